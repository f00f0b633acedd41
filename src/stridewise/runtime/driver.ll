; Runs a table of kernels on a team of threads. `pool.py` describes the protocol and fills in the
; structures; the two must agree.

%Job = type { ptr, i64, ptr, i64, i64, [0 x i64] }
;           steps, step count, scratch, scratch bytes for each thread, verdict count, regions
%Step = type { ptr, i64, i64, [0 x { i64, i64 }] }
;           kernel, whether a barrier precedes it, argument count, (region, offset) of each
%Seat = type { i64, ptr, [14 x i64] }
;           state, the lock that its worker sleeps on
%Pool = type { [16 x i64], [16 x i64], ptr, i64, ptr, ptr, ptr, [11 x i64], [0 x %Seat] }
;           arrivals, phase, job, threads, yield, acquire, release, padding, seats

; Wait a moment. Giving way now and then is what keeps a busy machine from stalling every barrier.
define internal void @pause(ptr %pool, i64 %spins) {
  PAUSE
  %low = and i64 %spins, 127
  %tired = icmp eq i64 %low, 127
  br i1 %tired, label %yield, label %done
yield:
  %slot = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %function = load ptr, ptr %slot
  call i32 %function()
  br label %done
done:
  ret void
}

define internal void @wait_while(ptr %pool, ptr %word, i64 %value) {
entry:
  br label %check
check:
  %spins = phi i64 [0, %entry], [%next, %wait]
  %now = load atomic i64, ptr %word acquire, align 8
  %same = icmp eq i64 %now, %value
  br i1 %same, label %wait, label %done
wait:
  call void @pause(ptr %pool, i64 %spins)
  %next = add i64 %spins, 1
  br label %check
done:
  ret void
}

define internal void @barrier(ptr %pool, i64 %threads) {
  %phase = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %current = load atomic i64, ptr %phase monotonic, align 8
  %earlier = atomicrmw add ptr %pool, i64 1 acq_rel
  %arrived = add i64 %earlier, 1
  %is_last = icmp eq i64 %arrived, %threads
  br i1 %is_last, label %open, label %wait
open:
  store atomic i64 0, ptr %pool monotonic, align 8
  %following = add i64 %current, 1
  store atomic i64 %following, ptr %phase release, align 8
  ret void
wait:
  call void @wait_while(ptr %pool, ptr %phase, i64 %current)
  ret void
}

; One thread's pass over the steps. Its scratch starts with room for a kernel's arguments.
define internal void @run_steps(ptr %pool, ptr %job, i64 %thread, i64 %threads) {
entry:
  %header = load { ptr, i64, ptr, i64, i64 }, ptr %job
  %first = extractvalue { ptr, i64, ptr, i64, i64 } %header, 0
  %count = extractvalue { ptr, i64, ptr, i64, i64 } %header, 1
  %all_scratch = extractvalue { ptr, i64, ptr, i64, i64 } %header, 2
  %scratch_bytes = extractvalue { ptr, i64, ptr, i64, i64 } %header, 3
  %skipped = mul i64 %thread, %scratch_bytes
  %arguments = getelementptr i8, ptr %all_scratch, i64 %skipped
  %in_team = icmp ugt i64 %threads, 1
  br label %next_step
next_step:
  %number = phi i64 [0, %entry], [%following, %launch]
  %step = phi ptr [%first, %entry], [%pair, %launch]
  %finished = icmp eq i64 %number, %count
  br i1 %finished, label %done, label %begin
begin:
  %fields = load { ptr, i64, i64 }, ptr %step
  %kernel = extractvalue { ptr, i64, i64 } %fields, 0
  %waits = extractvalue { ptr, i64, i64 } %fields, 1
  %arity = extractvalue { ptr, i64, i64 } %fields, 2
  br label %next_argument
next_argument:
  %i = phi i64 [0, %begin], [%j, %resolve]
  %pair = getelementptr %Step, ptr %step, i64 0, i32 3, i64 %i
  %resolved = icmp eq i64 %i, %arity
  br i1 %resolved, label %ready, label %resolve
resolve:
  %place = load { i64, i64 }, ptr %pair
  %region = extractvalue { i64, i64 } %place, 0
  %offset = extractvalue { i64, i64 } %place, 1
  %base_slot = getelementptr %Job, ptr %job, i64 0, i32 5, i64 %region
  %base = load i64, ptr %base_slot
  %address = add i64 %base, %offset
  %argument = getelementptr i64, ptr %arguments, i64 %i
  store i64 %address, ptr %argument
  %j = add i64 %i, 1
  br label %next_argument
ready:
  %asked = icmp ne i64 %waits, 0
  %must_wait = and i1 %asked, %in_team
  br i1 %must_wait, label %wait, label %launch
wait:
  call void @barrier(ptr %pool, i64 %threads)
  br label %launch
launch:
  %padded = add i64 %arity, 7
  %whole_lines = and i64 %padded, -8
  %scratch = getelementptr i64, ptr %arguments, i64 %whole_lines
  call void %kernel(ptr %arguments, ptr %scratch, i64 %thread, i64 %threads)
  %following = add i64 %number, 1
  br label %next_step
done:
  ret void
}

; A worker's whole life. The states of its seat are 0: spinning, 1: working, 2: asleep.
define void @serve(ptr %pool, i64 %thread) {
entry:
  %seat = getelementptr %Pool, ptr %pool, i64 0, i32 8, i64 %thread
  br label %idle
idle:
  %spins = phi i64 [0, %entry], [%next, %spin], [0, %drowsy], [0, %sleep], [0, %work]
  %state = load atomic i64, ptr %seat acquire, align 8
  %called = icmp eq i64 %state, 1
  br i1 %called, label %work, label %spin
spin:
  call void @pause(ptr %pool, i64 %spins)
  %next = add i64 %spins, 1
  %patient = icmp ult i64 %next, 20000
  br i1 %patient, label %idle, label %drowsy
drowsy:
  %exchange = cmpxchg ptr %seat, i64 0, i64 2 acq_rel acquire
  %still_idle = extractvalue { i64, i1 } %exchange, 1
  br i1 %still_idle, label %sleep, label %idle
sleep:
  %lock_slot = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %lock = load ptr, ptr %lock_slot
  %acquire_slot = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %acquire = load ptr, ptr %acquire_slot
  call i32 %acquire(ptr %lock, i32 1)
  br label %idle
work:
  %job_slot = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %job = load ptr, ptr %job_slot
  %threads_slot = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %threads = load i64, ptr %threads_slot
  call void @run_steps(ptr %pool, ptr %job, i64 %thread, i64 %threads)
  store atomic i64 0, ptr %seat release, align 8
  br label %idle
}

; Run a job, with the caller as thread 0. Returns the number of the first verdict that reports a
; failure, or else the number of verdicts. With one thread, the pool is not touched.
define i64 @run(ptr %pool, ptr %job, i64 %threads) {
entry:
  %alone = icmp eq i64 %threads, 1
  br i1 %alone, label %work, label %post
post:
  %job_slot = getelementptr %Pool, ptr %pool, i64 0, i32 2
  store ptr %job, ptr %job_slot
  %threads_slot = getelementptr %Pool, ptr %pool, i64 0, i32 3
  store i64 %threads, ptr %threads_slot
  br label %call
call:
  %i = phi i64 [1, %post], [%j, %called]
  %seat = getelementptr %Pool, ptr %pool, i64 0, i32 8, i64 %i
  %state = atomicrmw xchg ptr %seat, i64 1 acq_rel
  %asleep = icmp eq i64 %state, 2
  br i1 %asleep, label %wake, label %called
wake:
  %lock_slot = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %lock = load ptr, ptr %lock_slot
  %release_slot = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %release = load ptr, ptr %release_slot
  call void %release(ptr %lock)
  br label %called
called:
  %j = add i64 %i, 1
  %all_called = icmp eq i64 %j, %threads
  br i1 %all_called, label %work, label %call
work:
  call void @run_steps(ptr %pool, ptr %job, i64 0, i64 %threads)
  br label %join
join:
  %k = phi i64 [1, %work], [%l, %wait]
  %all_done = icmp eq i64 %k, %threads
  br i1 %all_done, label %judge, label %wait
wait:
  %other = getelementptr %Pool, ptr %pool, i64 0, i32 8, i64 %k
  call void @wait_while(ptr %pool, ptr %other, i64 1)
  %l = add i64 %k, 1
  br label %join
judge:
  %count_slot = getelementptr %Job, ptr %job, i64 0, i32 4
  %count = load i64, ptr %count_slot
  %arena_slot = getelementptr %Job, ptr %job, i64 0, i32 5, i64 2
  %verdicts = load ptr, ptr %arena_slot
  br label %next_verdict
next_verdict:
  %m = phi i64 [0, %judge], [%n, %read]
  %all_read = icmp eq i64 %m, %count
  br i1 %all_read, label %done, label %read
read:
  %verdict_slot = getelementptr i64, ptr %verdicts, i64 %m
  %verdict = load i64, ptr %verdict_slot
  %n = add i64 %m, 1
  %passed = icmp eq i64 %verdict, -9223372036854775808
  br i1 %passed, label %next_verdict, label %done
done:
  ret i64 %m
}
