; Runs a table of kernels on a team of threads. `runner.py` and `pool.py` fill in the structures,
; and must agree with them.
;
; A kernel is a number of independent units. Each thread has an even share of them, which it claims
; piece by piece. When its own share is gone, it steals from the others'. Steps wait for work to be
; finished, never for threads. But the caller returns only when every worker that has started on the
; job has left it, so a preempted worker delays the call even if it has claimed nothing.

%Job = type { ptr, i64, ptr, i64, i64, [0 x i64] }
;           steps, step count, per-thread scratch, its bytes for one thread, error slot count,
;           base address of each region
; A thread's scratch holds, for each step, how much of its share is claimed; then the arguments of
; the current kernel; then, from the next cache line, that kernel's own scratch.
%Step = type { ptr, i64, i64, i64, i64, i64, [0 x { i64, i64 }] }
;           kernel, whether it needs all earlier steps done, units, grain, least claim,
;           argument count, (region, offset) of each argument
%WorkerSlot = type { i64, ptr, [14 x i64] }
;           state (0: spinning, 1: called, 2: asleep, 3: working), the lock that its worker sleeps on
%Pool = type { [16 x i64], ptr, i64, ptr, ptr, ptr, i64, i64, [9 x i64], [0 x %WorkerSlot] }
;           finished units, job, threads, yield, acquire, release, the caller's floating-point mode
;           (such as flushing subnormals, which would make bits depend on who ran what), whether a
;           caller has the pool, worker slots

define internal i64 @word(ptr %structure, i64 %field) {
  %slot = getelementptr i64, ptr %structure, i64 %field
  %value = load i64, ptr %slot
  ret i64 %value
}

define internal ptr @pointer(ptr %structure, i64 %field) {
  %slot = getelementptr ptr, ptr %structure, i64 %field
  %value = load ptr, ptr %slot
  ret ptr %value
}

define internal ptr @thread_scratch(ptr %job, i64 %thread) {
  %all_scratch = call ptr @pointer(ptr %job, i64 2)
  %bytes = call i64 @word(ptr %job, i64 3)
  %skipped = mul i64 %thread, %bytes
  %thread_scratch = getelementptr i8, ptr %all_scratch, i64 %skipped
  ret ptr %thread_scratch
}

; Wait a moment, and now and then give the core to a thread that has work.
define internal void @pause(ptr %pool, i64 %spins) {
  PAUSE
  %low = and i64 %spins, 127
  %should_yield = icmp eq i64 %low, 127
  br i1 %should_yield, label %yield, label %done
yield:
  %function = call ptr @pointer(ptr %pool, i64 18)
  call i32 %function()
  br label %done
done:
  ret void
}

; Wait until the word at %word lies in [%low, %high].
define internal void @await(ptr %pool, ptr %word, i64 %low, i64 %high) {
entry:
  br label %check
check:
  %spins = phi i64 [0, %entry], [%next, %wait]
  %now = load atomic i64, ptr %word acquire, align 8
  %above = icmp sge i64 %now, %low
  %below = icmp sle i64 %now, %high
  %reached = and i1 %above, %below
  br i1 %reached, label %done, label %wait
wait:
  call void @pause(ptr %pool, i64 %spins)
  %next = add i64 %spins, 1
  br label %check
done:
  ret void
}

; Write the addresses and sizes that a step's kernel takes. Returns the next step.
define internal ptr @resolve(ptr %job, ptr %step, ptr %arguments) {
entry:
  %arity = call i64 @word(ptr %step, i64 5)
  br label %next
next:
  %i = phi i64 [0, %entry], [%j, %resolve]
  %pair = getelementptr %Step, ptr %step, i64 0, i32 6, i64 %i
  %resolved = icmp eq i64 %i, %arity
  br i1 %resolved, label %done, label %resolve
resolve:
  %region = call i64 @word(ptr %pair, i64 0)
  %offset = call i64 @word(ptr %pair, i64 1)
  %regions = getelementptr %Job, ptr %job, i64 0, i32 5
  %base = call i64 @word(ptr %regions, i64 %region)
  %address = add i64 %base, %offset
  %argument = getelementptr i64, ptr %arguments, i64 %i
  store i64 %address, ptr %argument
  %j = add i64 %i, 1
  br label %next
done:
  ret ptr %pair
}

; Run what is left of the share [%first, %last). Each claim takes half of the rest, but no less than
; the step's least, and ends on a multiple of its grain if it reaches one. Returns the units run.
define internal i64 @drain(ptr %step, ptr %claimed, i64 %first, i64 %last, ptr %arguments, ptr %scratch) {
entry:
  %kernel = call ptr @pointer(ptr %step, i64 0)
  %grain = call i64 @word(ptr %step, i64 3)
  %least = call i64 @word(ptr %step, i64 4)
  br label %look
look:
  %total = phi i64 [0, %entry], [%total, %claim], [%more, %run]
  %taken = load atomic i64, ptr %claimed monotonic, align 8
  %begin = add i64 %first, %taken
  %left = sub i64 %last, %begin
  %is_gone = icmp sle i64 %left, 0
  br i1 %is_gone, label %done, label %claim
claim:
  %half = lshr i64 %left, 1
  %wanted = call i64 @llvm.smax(i64 %half, i64 %least)
  %reach = add i64 %begin, %wanted
  %excess = urem i64 %reach, %grain
  %even = sub i64 %reach, %excess
  %reaches_one = icmp sgt i64 %even, %begin
  %stop = select i1 %reaches_one, i64 %even, i64 %reach
  %end = call i64 @llvm.smin(i64 %stop, i64 %last)
  %count = sub i64 %end, %begin
  %now_taken = add i64 %taken, %count
  %exchange = cmpxchg ptr %claimed, i64 %taken, i64 %now_taken monotonic monotonic
  %won = extractvalue { i64, i1 } %exchange, 1
  br i1 %won, label %run, label %look
run:
  call void %kernel(ptr %arguments, ptr %scratch, i64 %begin, i64 %end)
  %more = add i64 %total, %count
  br label %look
done:
  ret i64 %total
}

; Do one thread's part of a step: its own share first, then its neighbours'.
define internal void @take_part(ptr %pool, ptr %job, ptr %step, i64 %number, i64 %thread, i64 %threads, ptr %arguments, ptr %scratch) {
entry:
  %units = call i64 @word(ptr %step, i64 2)
  br label %share
share:
  %owner = phi i64 [%thread, %entry], [%neighbour, %share]
  %total = phi i64 [0, %entry], [%more, %share]
  %following = add i64 %owner, 1
  %before = mul i64 %units, %owner
  %through = mul i64 %units, %following
  %first = udiv i64 %before, %threads
  %last = udiv i64 %through, %threads
  %thread_scratch = call ptr @thread_scratch(ptr %job, i64 %owner)
  %claimed = getelementptr i64, ptr %thread_scratch, i64 %number
  %count = call i64 @drain(ptr %step, ptr %claimed, i64 %first, i64 %last, ptr %arguments, ptr %scratch)
  %more = add i64 %total, %count
  %neighbour = urem i64 %following, %threads
  %went_round = icmp eq i64 %neighbour, %thread
  br i1 %went_round, label %report, label %share
report:
  atomicrmw add ptr %pool, i64 %more release
  ret void
}

; Take one thread through all the steps. Returns the number of units in all of them.
define internal i64 @run_steps(ptr %pool, ptr %job, i64 %thread, i64 %threads) {
entry:
  ; Another thread may have loaded the kernels, over code that this core has already fetched.
  REFETCH
  %first = call ptr @pointer(ptr %job, i64 0)
  %count = call i64 @word(ptr %job, i64 1)
  %thread_scratch = call ptr @thread_scratch(ptr %job, i64 %thread)
  %arguments = getelementptr i64, ptr %thread_scratch, i64 %count
  %alone = icmp eq i64 %threads, 1
  br label %next
next:
  %number = phi i64 [0, %entry], [%following, %advance]
  %step = phi ptr [%first, %entry], [%next_step, %advance]
  %earlier = phi i64 [0, %entry], [%so_far, %advance]
  %finished = icmp eq i64 %number, %count
  br i1 %finished, label %done, label %prepare
prepare:
  %next_step = call ptr @resolve(ptr %job, ptr %step, ptr %arguments)
  %units = call i64 @word(ptr %step, i64 2)
  %arity = call i64 @word(ptr %step, i64 5)
  %used = add i64 %count, %arity
  %padded = add i64 %used, 7
  %whole_lines = and i64 %padded, -8
  %scratch = getelementptr i64, ptr %thread_scratch, i64 %whole_lines
  store i64 -1, ptr %scratch  ; Tells the kernel that its scratch holds nothing packed yet.
  br i1 %alone, label %solo, label %team
solo:
  %kernel = call ptr @pointer(ptr %step, i64 0)
  call void %kernel(ptr %arguments, ptr %scratch, i64 0, i64 %units)
  br label %advance
team:
  %waits = call i64 @word(ptr %step, i64 1)
  %must_wait = icmp ne i64 %waits, 0
  br i1 %must_wait, label %wait, label %work
wait:
  call void @await(ptr %pool, ptr %pool, i64 %earlier, i64 9223372036854775807)
  br label %work
work:
  call void @take_part(ptr %pool, ptr %job, ptr %step, i64 %number, i64 %thread, i64 %threads, ptr %arguments, ptr %scratch)
  br label %advance
advance:
  %following = add i64 %number, 1
  %so_far = add i64 %earlier, %units
  br label %next
done:
  ret i64 %earlier
}

; A worker spins or sleeps until it is called, runs its part of the job, and starts over.
define void @worker_loop(ptr %pool, i64 %thread) {
entry:
  %worker_slot = getelementptr %Pool, ptr %pool, i64 0, i32 9, i64 %thread
  br label %idle
idle:
  %spins = phi i64 [0, %entry], [%next, %spin], [0, %answer], [0, %try_sleep], [0, %sleep], [0, %work]
  %state = load atomic i64, ptr %worker_slot monotonic, align 8
  %is_called = icmp eq i64 %state, 1
  br i1 %is_called, label %answer, label %spin
spin:
  call void @pause(ptr %pool, i64 %spins)
  %next = add i64 %spins, 1
  %keeps_spinning = icmp ult i64 %next, 20000
  br i1 %keeps_spinning, label %idle, label %try_sleep
try_sleep:
  %sleeping = cmpxchg ptr %worker_slot, i64 0, i64 2 acq_rel acquire
  %still_idle = extractvalue { i64, i1 } %sleeping, 1
  br i1 %still_idle, label %sleep, label %idle
sleep:
  %lock = call ptr @pointer(ptr %worker_slot, i64 1)
  %acquire = call ptr @pointer(ptr %pool, i64 19)
  call i32 %acquire(ptr %lock, i32 1)
  br label %idle
answer:
  %starting = cmpxchg ptr %worker_slot, i64 1, i64 3 acq_rel acquire
  %still_needed = extractvalue { i64, i1 } %starting, 1
  br i1 %still_needed, label %work, label %idle
work:
  %mode = getelementptr %Pool, ptr %pool, i64 0, i32 6
  ADOPT_MODE
  %job = call ptr @pointer(ptr %pool, i64 16)
  %threads = call i64 @word(ptr %pool, i64 17)
  call i64 @run_steps(ptr %pool, ptr %job, i64 %thread, i64 %threads)
  store atomic i64 0, ptr %worker_slot release, align 8
  br label %idle
}

define internal void @clear_claims(ptr %job, i64 %threads) "no-builtins" {
entry:
  %count = call i64 @word(ptr %job, i64 1)
  br label %next_thread
next_thread:
  %thread = phi i64 [0, %entry], [%following, %cleared]
  %thread_scratch = call ptr @thread_scratch(ptr %job, i64 %thread)
  br label %next_claim
next_claim:
  %i = phi i64 [0, %next_thread], [%j, %next_claim]
  %claimed = getelementptr i64, ptr %thread_scratch, i64 %i
  store atomic i64 0, ptr %claimed monotonic, align 8
  %j = add i64 %i, 1
  %more = icmp ult i64 %j, %count
  br i1 %more, label %next_claim, label %cleared
cleared:
  %following = add i64 %thread, 1
  %all = icmp eq i64 %following, %threads
  br i1 %all, label %done, label %next_thread
done:
  ret void
}

define internal void @run_as_team(ptr %pool, ptr %job, i64 %threads) {
entry:
  call void @clear_claims(ptr %job, i64 %threads)
  store atomic i64 0, ptr %pool monotonic, align 8
  %job_slot = getelementptr %Pool, ptr %pool, i64 0, i32 1
  store ptr %job, ptr %job_slot
  %threads_slot = getelementptr %Pool, ptr %pool, i64 0, i32 2
  store i64 %threads, ptr %threads_slot
  %mode = getelementptr %Pool, ptr %pool, i64 0, i32 6
  RECORD_MODE
  br label %call
call:
  %i = phi i64 [1, %entry], [%j, %called]
  %worker_slot = getelementptr %Pool, ptr %pool, i64 0, i32 9, i64 %i
  %state = atomicrmw xchg ptr %worker_slot, i64 1 acq_rel
  %is_asleep = icmp eq i64 %state, 2
  br i1 %is_asleep, label %wake, label %called
wake:
  %lock = call ptr @pointer(ptr %worker_slot, i64 1)
  %release = call ptr @pointer(ptr %pool, i64 20)
  call void %release(ptr %lock)
  br label %called
called:
  %j = add i64 %i, 1
  %all_called = icmp eq i64 %j, %threads
  br i1 %all_called, label %work, label %call
work:
  %units = call i64 @run_steps(ptr %pool, ptr %job, i64 0, i64 %threads)
  call void @await(ptr %pool, ptr %pool, i64 %units, i64 %units)
  br label %dismiss
dismiss:  ; A worker that has not started is no longer needed. The others must leave the job.
  %k = phi i64 [1, %work], [%l, %dismiss]
  %other = getelementptr %Pool, ptr %pool, i64 0, i32 9, i64 %k
  cmpxchg ptr %other, i64 1, i64 0 acq_rel acquire
  call void @await(ptr %pool, ptr %other, i64 0, i64 2)
  %l = add i64 %k, 1
  %all_gone = icmp eq i64 %l, %threads
  br i1 %all_gone, label %done, label %dismiss
done:
  ret void
}

; Run a job, with the caller as thread 0. With one thread, the pool is not touched. A caller that
; finds it taken works alone. Returns the number of the first error slot that reports a failure, or
; else the number of error slots.
define i64 @run(ptr %pool, ptr %job, i64 %threads) {
entry:
  %alone = icmp eq i64 %threads, 1
  br i1 %alone, label %solo, label %take
take:
  %taken = getelementptr %Pool, ptr %pool, i64 0, i32 7
  %taking = cmpxchg ptr %taken, i64 0, i64 1 acquire monotonic
  %was_free = extractvalue { i64, i1 } %taking, 1
  br i1 %was_free, label %team, label %solo
solo:
  call i64 @run_steps(ptr %pool, ptr %job, i64 0, i64 1)
  br label %find_error
team:
  call void @run_as_team(ptr %pool, ptr %job, i64 %threads)
  store atomic i64 0, ptr %taken release, align 8
  br label %find_error
find_error:
  %count = call i64 @word(ptr %job, i64 4)
  %arena = call ptr @pointer(ptr %job, i64 7)
  br label %next
next:
  %i = phi i64 [0, %find_error], [%j, %read]
  %all_read = icmp eq i64 %i, %count
  br i1 %all_read, label %done, label %read
read:
  %position = mul i64 %i, 8  ; The slots are `ERROR_SLOT_BYTES` apart.
  %error_slot = call i64 @word(ptr %arena, i64 %position)
  %j = add i64 %i, 1
  %passed = icmp eq i64 %error_slot, -9223372036854775808
  br i1 %passed, label %next, label %done
done:
  ret i64 %i
}

; Perform a script's instructions from %start up to %end. `script.py` writes them, in four words each:
;   0 SET           a b c   register a becomes register b plus c
;   1 LOAD_FLAG     a b     register a becomes the bool at the address in register b: 0 or 1
;   2 JUMP_IF_ZERO  a b     go to instruction b if register a is zero
;   3 COPY          a b c   copy c bytes to the address in register a, from that in register b
;   4 RUN           a b c   run the job that starts at register a on at most b threads; c is its work
; Returns the next instruction, which is before %end if much work has been done. If a job reports a
; failure, returns the complement of its instruction instead.
define i64 @perform(ptr %pool, ptr %script, i64 %start, i64 %end, ptr %registers, ptr %memmove, i64 %threads) {
entry:
  br label %next
next:
  %place = phi i64 [%start, %entry], [%following, %set], [%following, %load_flag], [%chosen, %jump], [%following, %copy], [%following, %run]
  %work = phi i64 [0, %entry], [%work, %set], [%work, %load_flag], [%work, %jump], [%work, %copy], [%more, %run]
  %finished = icmp eq i64 %place, %end
  %should_pause = icmp ugt i64 %work, 17179869184
  %stops = or i1 %finished, %should_pause
  br i1 %stops, label %done, label %decode
decode:
  %instruction = getelementptr [4 x i64], ptr %script, i64 %place
  %op = call i64 @word(ptr %instruction, i64 0)
  %a = call i64 @word(ptr %instruction, i64 1)
  %b = call i64 @word(ptr %instruction, i64 2)
  %c = call i64 @word(ptr %instruction, i64 3)
  %register = getelementptr i64, ptr %registers, i64 %a
  %following = add i64 %place, 1
  switch i64 %op, label %start_job [i64 0, label %set  i64 1, label %load_flag  i64 2, label %jump  i64 3, label %copy]
set:
  %base = call i64 @word(ptr %registers, i64 %b)
  %sum = add i64 %base, %c
  store i64 %sum, ptr %register
  br label %next
load_flag:
  %tensor = call ptr @pointer(ptr %registers, i64 %b)
  %byte = load i8, ptr %tensor
  %is_true = icmp ne i8 %byte, 0
  %flag = zext i1 %is_true to i64
  store i64 %flag, ptr %register
  br label %next
jump:
  %value = load i64, ptr %register
  %is_zero = icmp eq i64 %value, 0
  %chosen = select i1 %is_zero, i64 %b, i64 %following
  br label %next
copy:
  %target = load ptr, ptr %register
  %source = call ptr @pointer(ptr %registers, i64 %b)
  call ptr %memmove(ptr %target, ptr %source, i64 %c)
  br label %next
start_job:
  %useful = call i64 @llvm.smin(i64 %threads, i64 %b)
  %first_failure = call i64 @run(ptr %pool, ptr %register, i64 %useful)
  %slots = call i64 @word(ptr %register, i64 4)
  %passed = icmp eq i64 %first_failure, %slots
  br i1 %passed, label %run, label %failed
run:
  %more = add i64 %work, %c
  br label %next
failed:
  %complement = xor i64 %place, -1
  ret i64 %complement
done:
  ret i64 %place
}
