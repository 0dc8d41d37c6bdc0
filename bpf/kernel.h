// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
// The few kernel types and helpers that teardown.c uses. Field offsets are
// relocated at load time (CO-RE), so only names and widths matter here.
#pragma once

typedef unsigned char u8;
typedef unsigned int u32;
typedef int s32;
typedef unsigned long long u64;

#define SEC(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
#define MAP_NUMBER(name, value) int (*name)[value]
#define MAP_TYPE(name, type) type *name

#define BPF_MAP_TYPE_ARRAY 2
#define BPF_MAP_TYPE_RINGBUF 27
#define PF_EXITING 0x4
#define PF_KTHREAD 0x200000

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct list_head {
	struct list_head *next;
};

struct fuse_conn {
	unsigned int connected;
	u32 dev;
	struct list_head mounts;
};

struct fuse_chan {
	struct fuse_conn *conn;
	unsigned int connected;
};

struct signal_struct {
	struct mm_struct *oom_mm;
};

struct task_struct {
	unsigned int flags;
	int exit_code;
	struct task_struct *group_leader;
	char comm[16];
	struct signal_struct *signal;
};

#if defined(__TARGET_ARCH_x86)
struct pt_regs {
	unsigned long di, orig_ax;
};
#define FIRST_ARGUMENT di
#define SYSCALL_NUMBER orig_ax
#elif defined(__TARGET_ARCH_arm64)
struct pt_regs {
	u64 regs[31];
	s32 syscallno;
};
#define FIRST_ARGUMENT regs[0]
#define SYSCALL_NUMBER syscallno
#endif
#pragma clang attribute pop

enum bpf_func_id { BPF_FUNC_task_pt_regs = 175 };

static void *(*bpf_map_lookup_elem)(void *map, const void *key) = (void *)1;
static u64 (*bpf_ktime_get_ns)(void) = (void *)5;
static struct task_struct *(*bpf_get_current_task)(void) = (void *)35;
static long (*bpf_probe_read_kernel)(void *to, u32 size, const void *from) = (void *)113;
static long (*bpf_ringbuf_output)(void *ring, void *data, u64 size, u64 flags) = (void *)130;
static struct task_struct *(*bpf_get_current_task_btf)(void) = (void *)158;
static struct pt_regs *(*bpf_task_pt_regs)(struct task_struct *task) = (void *)175;

#define READ(field) ({ \
	typeof(field) value_; \
	bpf_probe_read_kernel(&value_, sizeof(value_), &(field)); \
	value_; \
})

#define HAS_HELPER(id) __builtin_preserve_enum_value(*(enum bpf_func_id *)id, 0)
