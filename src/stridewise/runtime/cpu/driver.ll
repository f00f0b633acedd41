; Runs a table of kernels on a pool of threads. `runner.py`, `phases.py` and `pool.py` fill in the
; structures, and must agree with them.
;
; One phase is open at a time. Each member of its team claims the slices of its own share, reports
; them, and then steals from the others'. Whoever finishes the last slice opens the next phase.
;
; Nobody waits for a thread, only for slices. So a worker may be preempted while its job ends and
; is freed. That is safe because a thread reads the job only while it has a slice to report. Until
; then it touches only the pool, which is never freed, and where a late claim fails.

%Job = type { ptr, ptr, ptr, i64, i64, [0 x i64] }
;           steps, phases, per-thread scratch, its bytes for one thread, error slot count,
;           base address of each region
; A thread's scratch holds a kernel's arguments, and from the next cache line that kernel's own.
%Step = type { ptr, i64, [0 x { i64, i64 }] }
;           kernel, argument count, (region, offset) of each argument
%Phase = type { i64, i64, i64, i64 }
;           where its steps start, where its slices start, team size, slices in each share
; The first phase is the whole job, for one thread. A team's follow, up to one with no team.
%Slice = type { i64, i64, i64 }
;           step, first unit, the unit after the last. One that only pads a share has no units.
%Member = type { i64, [15 x i64], i64, ptr, ptr, i64, i64, [11 x i64] }
;           claims on its share; whether it is asleep, the lock that it sleeps on, its pool, its
;           number there, whether a thread has become it
%Pool = type { i64, ptr, ptr, i64, [12 x i64], i64, [15 x i64], i64, [15 x i64], [16 x ptr], [0 x %Member] }
;           ticket, job, open phase, the caller's floating-point mode (such as flushing subnormals,
;           which would make bits depend on who ran what); unreported slices; whether a caller has
;           the pool; the functions yield, acquire and release; members
; A ticket is all that a claim needs to know of the open phase: from the top, 48 bits of a serial
; number, 11 of the team's size and 5 of the slices in a share. A member's claims have the same
; serial number above their count. They only grow, so nothing is cleared between phases.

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

define internal i64 @team_of(i64 %ticket) {
  %shifted = lshr i64 %ticket, 5
  %team = and i64 %shifted, 2047
  ret i64 %team
}

; Running slices

; Write the addresses and sizes that a step's kernel takes.
define internal void @resolve(ptr %job, ptr %step, ptr %arguments) {
entry:
  %arity = call i64 @word(ptr %step, i64 1)
  br label %next
next:
  %i = phi i64 [0, %entry], [%j, %resolve]
  %pair = getelementptr %Step, ptr %step, i64 0, i32 2, i64 %i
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
  ret void
}

; Run a slice of a phase. %latest holds the step that this thread's scratch is set up for, if any.
define internal void @run_slice(ptr %job, ptr %phase, i64 %number, i64 %thread, ptr %latest) noinline {
entry:
  %phases = call ptr @pointer(ptr %job, i64 1)
  %slices_at = call i64 @word(ptr %phase, i64 1)
  %slices = getelementptr i64, ptr %phases, i64 %slices_at
  %slice = getelementptr %Slice, ptr %slices, i64 %number
  %begin = call i64 @word(ptr %slice, i64 1)
  %end = call i64 @word(ptr %slice, i64 2)
  %is_padding = icmp eq i64 %begin, %end
  br i1 %is_padding, label %done, label %find
find:
  %steps = call ptr @pointer(ptr %job, i64 0)
  %start = call i64 @word(ptr %phase, i64 0)
  %offset = call i64 @word(ptr %slice, i64 0)
  %step_at = add i64 %start, %offset
  %step = getelementptr i64, ptr %steps, i64 %step_at
  %all_scratch = call ptr @pointer(ptr %job, i64 2)
  %bytes = call i64 @word(ptr %job, i64 3)
  %skipped = mul i64 %thread, %bytes
  %arguments = getelementptr i8, ptr %all_scratch, i64 %skipped
  %arity = call i64 @word(ptr %step, i64 1)
  %padded = add i64 %arity, 7
  %whole_lines = and i64 %padded, -8
  %scratch = getelementptr i64, ptr %arguments, i64 %whole_lines
  %previous = load ptr, ptr %latest
  %is_set_up = icmp eq ptr %previous, %step
  br i1 %is_set_up, label %run, label %set_up
set_up:
  ; Another thread may have loaded the kernel, over code that this core has already fetched.
  REFETCH
  call void @resolve(ptr %job, ptr %step, ptr %arguments)
  store i64 -1, ptr %scratch  ; Tells the kernel that its scratch holds nothing packed yet.
  store ptr %step, ptr %latest
  br label %run
run:
  %kernel = call ptr @pointer(ptr %step, i64 0)
  call void %kernel(ptr %arguments, ptr %scratch, i64 %begin, i64 %end)
  br label %done
done:
  ret void
}

; Run a phase whose team is one thread.
define internal void @run_alone(ptr %job, ptr %phase, i64 %thread) {
entry:
  %latest = alloca ptr
  store ptr null, ptr %latest
  %count = call i64 @word(ptr %phase, i64 3)
  br label %next
next:
  %i = phi i64 [0, %entry], [%j, %run]
  %finished = icmp eq i64 %i, %count
  br i1 %finished, label %done, label %run
run:
  call void @run_slice(ptr %job, ptr %phase, i64 %i, i64 %thread, ptr %latest)
  %j = add i64 %i, 1
  br label %next
done:
  ret void
}

; Waiting

; Wait a moment, and now and then give the core to a thread that has work.
define internal void @pause(ptr %pool, i64 %spins) {
  PAUSE
  %low = and i64 %spins, 127
  %should_yield = icmp eq i64 %low, 127
  br i1 %should_yield, label %yield, label %done
yield:
  %functions = getelementptr %Pool, ptr %pool, i64 0, i32 9
  %function = call ptr @pointer(ptr %functions, i64 0)
  call i32 %function()
  br label %done
done:
  ret void
}

; Whether a ticket calls on a thread that has last seen the ticket %seen. The end of a job calls on
; thread 0, which is the caller.
define internal i1 @calls_on(i64 %ticket, i64 %thread, i64 %seen) {
  %team = call i64 @team_of(i64 %ticket)
  %called = call i64 @llvm.umax(i64 %team, i64 1)
  %is_called = icmp ult i64 %thread, %called
  %is_new = icmp ne i64 %ticket, %seen
  %both = and i1 %is_called, %is_new
  ret i1 %both
}

; Spin for the next ticket that calls on a thread. Returns %seen if none has come when its spins,
; which count on from %spun, reach %patience.
define internal i64 @next_ticket(ptr %pool, i64 %thread, i64 %seen, i64 %spun, i64 %patience) {
entry:
  br label %look
look:
  %spins = phi i64 [%spun, %entry], [%next, %wait]
  %ticket = load atomic i64, ptr %pool seq_cst, align 8
  %is_called = call i1 @calls_on(i64 %ticket, i64 %thread, i64 %seen)
  br i1 %is_called, label %called, label %wait
wait:
  call void @pause(ptr %pool, i64 %spins)
  %next = add i64 %spins, 1
  %goes_on = icmp ult i64 %next, %patience
  br i1 %goes_on, label %look, label %give_up
called:
  ret i64 %ticket
give_up:
  ret i64 %seen
}

define internal void @wake(ptr %pool, i64 %thread) {
entry:
  %asleep = getelementptr %Pool, ptr %pool, i64 0, i32 10, i64 %thread, i32 2
  %state = load atomic i64, ptr %asleep seq_cst, align 8
  %is_awake = icmp eq i64 %state, 0
  br i1 %is_awake, label %done, label %try
try:
  %before = atomicrmw xchg ptr %asleep, i64 0 seq_cst
  %was_woken = icmp eq i64 %before, 0
  br i1 %was_woken, label %done, label %unlock
unlock:
  %lock = call ptr @pointer(ptr %asleep, i64 1)
  %functions = getelementptr %Pool, ptr %pool, i64 0, i32 9
  %release = call ptr @pointer(ptr %functions, i64 2)
  call void %release(ptr %lock)
  br label %done
done:
  ret void
}

; Waking a thread is a system call, so the team does that as a tree, with four children to a member.
define internal void @wake_children(ptr %pool, i64 %thread, i64 %team) {
entry:
  %before = mul i64 %thread, 4
  br label %next
next:
  %i = phi i64 [1, %entry], [%j, %wake]
  %child = add i64 %before, %i
  %is_child = icmp ule i64 %i, 4
  %is_member = icmp ult i64 %child, %team
  %both = and i1 %is_child, %is_member
  br i1 %both, label %wake, label %done
wake:
  call void @wake(ptr %pool, i64 %child)
  %j = add i64 %i, 1
  br label %next
done:
  ret void
}

define internal void @sleep_until_called(ptr %pool, i64 %thread, i64 %seen) {
entry:
  %asleep = getelementptr %Pool, ptr %pool, i64 0, i32 10, i64 %thread, i32 2
  store atomic i64 1, ptr %asleep seq_cst, align 8
  ; If a phase has just opened, the parent may have found this thread still awake.
  %ticket = load atomic i64, ptr %pool seq_cst, align 8
  %is_called = call i1 @calls_on(i64 %ticket, i64 %thread, i64 %seen)
  br i1 %is_called, label %wake, label %block
wake:
  call void @wake(ptr %pool, i64 %thread)
  br label %block
block:
  %lock = call ptr @pointer(ptr %asleep, i64 1)
  %functions = getelementptr %Pool, ptr %pool, i64 0, i32 9
  %acquire = call ptr @pointer(ptr %functions, i64 1)
  call i32 %acquire(ptr %lock, i32 1)
  ret void
}

; Working as a team

; Open the phase after %finished. Those that need only one thread are run here, with no barrier.
define internal void @open_next(ptr %pool, ptr %job, ptr %finished, i64 %thread) {
entry:
  br label %next
next:
  %previous = phi ptr [%finished, %entry], [%phase, %alone]
  %phase = getelementptr %Phase, ptr %previous, i64 1
  %team = call i64 @word(ptr %phase, i64 2)
  %is_alone = icmp eq i64 %team, 1
  br i1 %is_alone, label %alone, label %open
alone:
  call void @run_alone(ptr %job, ptr %phase, i64 %thread)
  br label %next
open:
  %slices = call i64 @word(ptr %phase, i64 3)
  %all_slices = mul i64 %team, %slices
  %unreported = getelementptr %Pool, ptr %pool, i64 0, i32 5
  store atomic i64 %all_slices, ptr %unreported monotonic, align 8
  %old = load atomic i64, ptr %pool monotonic, align 8
  %filled = or i64 %old, 65535
  %serial = add i64 %filled, 1
  %team_bits = shl i64 %team, 5
  %shape = or i64 %team_bits, %slices
  %ticket = or i64 %serial, %shape
  %open_phase = getelementptr %Pool, ptr %pool, i64 0, i32 2
  store ptr %phase, ptr %open_phase
  store atomic i64 %ticket, ptr %pool seq_cst, align 8
  ret void
}

; Claim and run what is left of %owner's share. Returns the number of slices run.
define internal i64 @drain(ptr %pool, i64 %ticket, i64 %owner, i64 %thread, ptr %latest) {
entry:
  %claims = getelementptr %Pool, ptr %pool, i64 0, i32 10, i64 %owner
  %serial = and i64 %ticket, -65536
  %slices = and i64 %ticket, 31
  %earlier_shares = mul i64 %owner, %slices
  br label %look
look:
  %count = phi i64 [0, %entry], [%count, %claim], [%more, %run]
  %found = load atomic i64, ptr %claims monotonic, align 8
  %ahead = sub i64 %found, %serial
  %taken = call i64 @llvm.smax(i64 %ahead, i64 0)
  %is_gone = icmp uge i64 %taken, %slices
  br i1 %is_gone, label %done, label %claim
claim:
  %before = add i64 %serial, %taken
  %after = add i64 %before, 1
  %exchange = cmpxchg ptr %claims, i64 %found, i64 %after acquire monotonic
  %won = extractvalue { i64, i1 } %exchange, 1
  br i1 %won, label %claimed, label %look
claimed:
  %is_first = icmp eq i64 %count, 0
  br i1 %is_first, label %adopt, label %run
adopt:
  %mode = getelementptr %Pool, ptr %pool, i64 0, i32 3
  ADOPT_MODE
  br label %run
run:
  %job = call ptr @pointer(ptr %pool, i64 1)
  %phase = call ptr @pointer(ptr %pool, i64 2)
  %number = add i64 %earlier_shares, %taken
  call void @run_slice(ptr %job, ptr %phase, i64 %number, i64 %thread, ptr %latest)
  %more = add i64 %count, 1
  br label %look
done:
  ret i64 %count
}

; Do a member's part of a phase: its own share, then its neighbours'. It lingers after each that has
; nothing left, so a balanced phase is over after a few visits, and yet every share is reached. Its
; spins add up over the visits, so that it yields in time to a preempted holder of a slice.
define internal void @take_part(ptr %pool, i64 %ticket, i64 %thread) {
entry:
  %latest = alloca ptr
  store ptr null, ptr %latest
  %team = call i64 @team_of(i64 %ticket)
  call void @wake_children(ptr %pool, i64 %thread, i64 %team)
  br label %visit
visit:
  %owner = phi i64 [%thread, %entry], [%neighbour, %move_on]
  %spun = phi i64 [0, %entry], [%spins, %move_on]
  %count = call i64 @drain(ptr %pool, i64 %ticket, i64 %owner, i64 %thread, ptr %latest)
  %found_none = icmp eq i64 %count, 0
  br i1 %found_none, label %linger, label %report
report:
  %unreported = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %before = atomicrmw sub ptr %unreported, i64 %count acq_rel
  %is_last = icmp eq i64 %before, %count
  br i1 %is_last, label %finish, label %move_on
linger:
  %patience = add i64 %spun, 16
  %newest = call i64 @next_ticket(ptr %pool, i64 0, i64 %ticket, i64 %spun, i64 %patience)
  %is_open = icmp eq i64 %newest, %ticket
  br i1 %is_open, label %move_on, label %done
move_on:
  %spins = phi i64 [%spun, %report], [%patience, %linger]
  %following = add i64 %owner, 1
  %wraps = icmp eq i64 %following, %team
  %neighbour = select i1 %wraps, i64 0, i64 %following
  %went_round = icmp eq i64 %neighbour, %thread
  br i1 %went_round, label %done, label %visit
finish:
  %job = call ptr @pointer(ptr %pool, i64 1)
  %phase = call ptr @pointer(ptr %pool, i64 2)
  call void @open_next(ptr %pool, ptr %job, ptr %phase, i64 %thread)
  br label %done
done:
  ret void
}

; A worker takes part in each phase whose team it is in, and sleeps if none has come for a while.
define internal void @worker_loop(ptr %pool, i64 %thread) {
entry:
  br label %wait
wait:
  %seen = phi i64 [0, %entry], [%seen, %sleep], [%ticket, %work]
  %ticket = call i64 @next_ticket(ptr %pool, i64 %thread, i64 %seen, i64 0, i64 20000)
  %is_idle = icmp eq i64 %ticket, %seen
  br i1 %is_idle, label %sleep, label %work
sleep:
  call void @sleep_until_called(ptr %pool, i64 %thread, i64 %seen)
  br label %wait
work:
  call void @take_part(ptr %pool, i64 %ticket, i64 %thread)
  br label %wait
}

; Where a new thread starts. After a Ctrl-C, a second may be started for a member. That one leaves.
define void @become_member(ptr %member) {
entry:
  %taken = getelementptr %Member, ptr %member, i64 0, i32 6
  %before = atomicrmw xchg ptr %taken, i64 1 monotonic
  %was_free = icmp eq i64 %before, 0
  br i1 %was_free, label %stay, label %leave
stay:
  %identity = getelementptr %Member, ptr %member, i64 0, i32 4
  %pool = call ptr @pointer(ptr %identity, i64 0)
  %thread = call i64 @word(ptr %identity, i64 1)
  call void @worker_loop(ptr %pool, i64 %thread)
  unreachable
leave:
  ret void
}

define internal void @run_as_team(ptr %pool, ptr %job, ptr %phases) {
entry:
  %idle = load atomic i64, ptr %pool monotonic, align 8
  %open_job = getelementptr %Pool, ptr %pool, i64 0, i32 1
  store ptr %job, ptr %open_job
  %mode = getelementptr %Pool, ptr %pool, i64 0, i32 3
  RECORD_MODE
  call void @open_next(ptr %pool, ptr %job, ptr %phases, i64 0)
  br label %wait
wait:
  %seen = phi i64 [%idle, %entry], [%ticket, %work]
  %ticket = call i64 @next_ticket(ptr %pool, i64 0, i64 %seen, i64 0, i64 -1)
  %team = call i64 @team_of(i64 %ticket)
  %has_ended = icmp eq i64 %team, 0
  br i1 %has_ended, label %done, label %work
work:
  call void @take_part(ptr %pool, i64 %ticket, i64 0)
  br label %wait
done:
  ret void
}

; Run a job, with the caller as thread 0. If it has no phases for a team, the pool is not touched. A
; caller that finds it taken works alone. Returns the number of the first error slot that reports a
; failure, or else the number of error slots.
define i64 @run(ptr %pool, ptr %job) {
entry:
  %phases = call ptr @pointer(ptr %job, i64 1)
  %second = getelementptr %Phase, ptr %phases, i64 1
  %first_team = call i64 @word(ptr %second, i64 2)
  %has_no_team = icmp eq i64 %first_team, 0
  br i1 %has_no_team, label %solo, label %take
take:
  %taken = getelementptr %Pool, ptr %pool, i64 0, i32 7
  %taking = cmpxchg ptr %taken, i64 0, i64 1 acquire monotonic
  %was_free = extractvalue { i64, i1 } %taking, 1
  br i1 %was_free, label %team, label %solo
solo:
  call void @run_alone(ptr %job, ptr %phases, i64 0)
  br label %find_error
team:
  call void @run_as_team(ptr %pool, ptr %job, ptr %phases)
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
;   4 RUN           a   c   run the job that starts at register a; c is its work
; Returns the next instruction, which is before %end if much work has been done. If a job reports a
; failure, returns the complement of its instruction instead.
define i64 @perform(ptr %pool, ptr %script, i64 %start, i64 %end, ptr %registers, ptr %memmove) {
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
  %first_failure = call i64 @run(ptr %pool, ptr %register)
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
