; Moves two consecutive states of MT19937 ahead by %blocks states. Nothing is tempered.
define void @advance(ptr %words, i64 %blocks) {
entry:
  %upper = getelementptr i32, ptr %words, i64 624
  br label %next_block

next_block:
  %left = phi i64 [%blocks, %entry], [%fewer, %twist]
  %fewer = sub i64 %left, 1
  %is_done = icmp sle i64 %left, 0
  br i1 %is_done, label %exit, label %shift

shift:
  call void @llvm.memcpy.p0.p0.i64(ptr %words, ptr %upper, i64 2496, i1 false)
  br label %twist

twist:
  %i = phi i64 [0, %shift], [%after, %twist]
  %here = getelementptr i32, ptr %words, i64 %i
  %beside = getelementptr i32, ptr %here, i64 1
  %middle = getelementptr i32, ptr %here, i64 397
  %place = getelementptr i32, ptr %here, i64 624
  %first = load <16 x i32>, ptr %here, align 4
  %second = load <16 x i32>, ptr %beside, align 4
  %far = load <16 x i32>, ptr %middle, align 4
  %top = and <16 x i32> %first, splat (i32 u0x80000000)
  %rest = and <16 x i32> %second, splat (i32 u0x7fffffff)
  %joined = or <16 x i32> %top, %rest
  %halved = lshr <16 x i32> %joined, splat (i32 1)
  %lowest = shl <16 x i32> %second, splat (i32 31)
  %if_odd = ashr <16 x i32> %lowest, splat (i32 31)
  %matrix = and <16 x i32> %if_odd, splat (i32 u0x9908b0df)
  %twisted = xor <16 x i32> %halved, %matrix
  %new = xor <16 x i32> %twisted, %far
  store <16 x i32> %new, ptr %place, align 4
  %after = add i64 %i, 16
  %is_whole = icmp eq i64 %after, 624
  br i1 %is_whole, label %next_block, label %twist

exit:
  ret void
}
