// Runs the threads of one group as fibers. A SIMD group runs on alone until all its lanes have
// ended or reached a threadgroup barrier, so that nothing happens to stay in step. Threads go from
// last to first, so that nothing happens to be in order either.
#pragma once
#include "memory.h"

inline void run_thread() {
  launch->program->entry(group, thread, launch->group_size, launch->groups, launch->simd_width);
}

namespace fibers {

enum State {
  ready,
  ended,
  at_group_barrier,
  at_simd_barrier,
  at_matrix_function,
  at_simd_function
};

// What a lane shows to the rest of its SIMD group.
union Offer {
  uint bits;
  ulong place[2];
  float factors[2][2];
};

struct Fiber {
  void* stack;
  State state;
  uint line, flags;
};

// Far more than a GPU thread may use. The odd part keeps the stacks out of each other's cache sets.
constexpr ulong stack_size = 256 * 1024 + 320;

inline char* stacks;
inline void* caller;
inline Fiber all[most_threads];
inline uint first_lane, cursor;

// Two sets take turns, so that a lane can make its next offer while others still read the last.
inline Offer offer_sets[2][widest_simd];
inline Offer *next_offers = offer_sets[0], *offers = offer_sets[1];
inline ulong active_lanes;

inline uint lane() { return thread - first_lane; }

[[gnu::naked, gnu::noinline]] inline void switch_stacks(void** save, void* resume) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
      "mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

inline void require_together(uint waiting, uint other, const char* what) {
  if (all[other].state == all[waiting].state && all[other].line == all[waiting].line) return;
  thread = other;
  if (all[other].state == ended)
    fault("ends without reaching the %s on line %u", what, all[waiting].line);
  fault("waits on line %u while others wait at the %s on line %u", all[other].line, what,
        all[waiting].line);
}

// A group's last SIMD group may be short.
inline uint end_of_lanes() {
  const uint end = first_lane + launch->simd_width;
  return end < launch->group_size ? end : launch->group_size;
}

inline uint last_simd_group() { return (launch->group_size - 1) & -launch->simd_width; }

// Lanes that have ended or wait for the whole group are inactive, which only plain SIMD functions
// allow.
inline bool release_simd_group() {
  const uint end = end_of_lanes();
  uint leader = first_lane;
  while (leader < end && all[leader].state <= at_group_barrier) ++leader;
  if (leader == end) return false;
  const State state = all[leader].state;
  active_lanes = 0;
  for (uint other = first_lane; other < end; ++other) {
    if (state == at_simd_function && all[other].state <= at_group_barrier) continue;
    require_together(leader, other, "SIMD-group call");
    active_lanes |= 1ul << (other - first_lane);
  }
  for (ulong lanes = active_lanes; lanes; lanes &= lanes - 1) {
    all[first_lane + __builtin_ctzl(lanes)].state = ready;
  }
  if (state == at_simd_barrier) memory::fence(memory::simd_fence[first_lane], all[leader].flags);
  Offer* const made = next_offers;
  next_offers = offers, offers = made;
  return true;
}

inline bool release_group() {
  uint leader = 0;
  while (leader < launch->group_size && all[leader].state == ended) ++leader;
  if (leader == launch->group_size) return false;
  for (uint other = 0; other < launch->group_size; ++other)
    require_together(leader, other, "barrier");
  for (uint other = 0; other < launch->group_size; ++other) all[other].state = ready;
  memory::fence(memory::group_fence, all[leader].flags);
  return true;
}

// Moves `thread` to the next one that can run; false when the group has ended.
inline bool advance() {
  for (;; cursor = end_of_lanes()) {
    while (cursor > first_lane) {
      if (all[--cursor].state != ready) continue;
      thread = cursor;
      memory::stack_top = stacks + (thread + 1) * stack_size;
      return true;
    }
    if (release_simd_group()) continue;
    if (first_lane == 0 && !release_group()) return false;
    first_lane = first_lane ? first_lane - launch->simd_width : last_simd_group();
  }
}

inline void wait(State state, uint line, uint flags = 0) {
  Fiber& fiber = all[thread];
  fiber.state = state, fiber.line = line, fiber.flags = flags;
  if (!advance())
    switch_stacks(&fiber.stack, caller);
  else if (&all[thread] != &fiber)
    switch_stacks(&fiber.stack, all[thread].stack);
}

inline void live() {
  run_thread();
  wait(ended, 0);
}

inline void run_group() {
  if (!stacks) stacks = static_cast<char*>(reserve(most_threads * stack_size));
  for (uint i = 0; i < launch->group_size; ++i) {
    // What switch_stacks pops: six registers, then where to go, aligned as a call would leave it.
    void** const top = reinterpret_cast<void**>(stacks + (i + 1) * stack_size);
    top[-2] = reinterpret_cast<void*>(live);
    all[i] = {top - 8, ready};
  }
  cursor = launch->group_size;
  first_lane = last_simd_group();
  advance();
  switch_stacks(&caller, all[thread].stack);
}

}  // namespace fibers
