// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
// Reports each FUSE connection that the kernel ends while it is still mounted.
// The task that runs the teardown is its cause: the dying daemon, or whoever
// aborted the connection.
#include "kernel.h"

char program_license[] SEC("license") = "Dual BSD/GPL";

struct teardown {
	u64 time; // CLOCK_MONOTONIC
	u32 device;
	u32 status;  // as from wait(2), if exiting
	s32 syscall; // -1 where the kernel cannot tell (before 5.15)
	u8 exiting;
	u8 oom;
	u8 kernel; // the task is a kernel thread
	u8 comm[16];
	u8 padding;
};

struct {
	MAP_NUMBER(type, BPF_MAP_TYPE_RINGBUF);
	MAP_NUMBER(max_entries, 64 << 10);
	MAP_TYPE(value, struct teardown);
} teardowns SEC(".maps");

// The number of teardowns that did not fit in the ring.
struct {
	MAP_NUMBER(type, BPF_MAP_TYPE_ARRAY);
	MAP_NUMBER(max_entries, 1);
	MAP_TYPE(key, u32);
	MAP_TYPE(value, u64);
} lost SEC(".maps");

INLINE int report(struct fuse_conn *conn, unsigned int connected)
{
	// Teardown runs several times a connection, and only the first call finds
	// it connected. An ordinary last unmount runs it with no mount left.
	if (!connected || READ(conn->mounts.next) == &conn->mounts)
		return 0;

	struct task_struct *task = bpf_get_current_task();
	struct task_struct *leader = READ(task->group_leader);
	struct signal_struct *signal = READ(task->signal);
	struct teardown event = {
		.time = bpf_ktime_get_ns(),
		.device = READ(conn->dev),
		.status = READ(task->exit_code),
		.syscall = -1,
		.exiting = (READ(task->flags) & PF_EXITING) != 0,
		.oom = READ(signal->oom_mm) != 0,
		.kernel = (READ(task->flags) & PF_KTHREAD) != 0,
	};
	bpf_probe_read_kernel(event.comm, sizeof(event.comm), &leader->comm);
	if (HAS_HELPER(BPF_FUNC_task_pt_regs)) {
		struct pt_regs *user = bpf_task_pt_regs(bpf_get_current_task_btf());
		event.syscall = READ(user->SYSCALL_NUMBER);
	}

	if (bpf_ringbuf_output(&teardowns, &event, sizeof(event), 0)) {
		u32 key = 0;
		u64 *count = bpf_map_lookup_elem(&lost, &key);
		if (count)
			__sync_fetch_and_add(count, 1);
	}
	return 0;
}

INLINE int report_conn(struct fuse_conn *conn)
{
	return report(conn, READ(conn->connected));
}

// Newer kernels keep the connected flag in a channel, and end that instead.
INLINE int report_chan(struct fuse_chan *chan)
{
	return report(READ(chan->conn), READ(chan->connected));
}

SEC("fentry/fuse_abort_conn")
int fentry_conn(u64 *args)
{
	return report_conn((void *)args[0]);
}

SEC("fentry/fuse_chan_abort")
int fentry_chan(u64 *args)
{
	return report_chan((void *)args[0]);
}

SEC("kprobe/fuse_abort_conn")
int kprobe_conn(struct pt_regs *regs)
{
	return report_conn((void *)READ(regs->FIRST_ARGUMENT));
}

SEC("kprobe/fuse_chan_abort")
int kprobe_chan(struct pt_regs *regs)
{
	return report_chan((void *)READ(regs->FIRST_ARGUMENT));
}

// The last resort reads no kernel struct, so it needs no BTF. It can tell neither
// which connection has ended nor whether that was an ordinary unmount. It runs on
// return, when fusectl already shows the end. If the ring is full nothing is lost:
// the hints that are waiting there ask for the same look.
INLINE int hint(void)
{
	u64 nothing = 0;
	bpf_ringbuf_output(&teardowns, &nothing, sizeof(nothing), 0);
	return 0;
}

SEC("kretprobe/fuse_abort_conn")
int kretprobe_conn(void *regs)
{
	return hint();
}

SEC("kretprobe/fuse_chan_abort")
int kretprobe_chan(void *regs)
{
	return hint();
}
