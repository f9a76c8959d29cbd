// The reduce-copy loop of every collective. A *pass* reduces N sources in order, and writes M targets.
#pragma once

#include "elements.hpp"

constexpr u32 THREADS = 512;

struct Operator {
    Op op;
    // In the accumulator's type.
    u64 factor;
};

// A pass, whose places are its sources and then its targets.
struct Pass {
    u32 sources, targets;
    // The low bits of all its addresses, or'ed together.
    u32 alignment;
    bool is_copy, is_prefix;
};

template <int BYTES> struct UnitOf { using Type = typename machine::WordOf<BYTES>::Type; };
template <> struct UnitOf<16> { using Type = detail::Vector; };

// Copies `start..end`, with four loads under way in each thread.
template <class Unit> SYMCOLL_INLINE void fan_out(u32 targets, char *const *places, u64 start, u64 end, u32 thread) {
    constexpr u32 STRIDE = THREADS * sizeof(Unit);
    const char *source = places[0];
#pragma unroll 1
    for (u64 at = start + thread * sizeof(Unit); at < end; at += 4 * STRIDE) {
        Unit units[4] = {};
#pragma unroll
        for (u32 each = 0; each < 4; each++)
            if (at + each * STRIDE < end) units[each] = *(const Unit *)(source + at + each * STRIDE);
#pragma unroll 1
        for (u32 index = 1; index <= targets; index++) {
            char *target = places[index];
#pragma unroll
            for (u32 each = 0; each < 4; each++)
                if (target != source && at + each * STRIDE < end) *(Unit *)(target + at + each * STRIDE) = units[each];
        }
    }
}

// Reduces `start..end` in groups of N elements.
template <class Format, int N> SYMCOLL_INLINE void reduce(const Pass &pass, const Operator &how, char *const *places, u64 start, u64 end, u32 thread) {
    using A = typename Format::Wide;
    struct Group { typename Format::Stored elements[N]; };
    using Unit = typename UnitOf<sizeof(Group)>::Type;
    // Single elements are only for edges, and are not worth loading four at a time.
    constexpr u32 BATCH = N > 1 ? 4 : 1;
    const A factor = bits<A>(machine::Word<A>(how.factor));
#pragma unroll 1
    for (u64 at = start + thread * sizeof(Unit); at < end; at += THREADS * sizeof(Unit)) {
        // Left uninitialised, every type's arrays would hold registers from the start of the kernel.
        A total[N] = {};
#pragma unroll 1
        for (u32 taken = 0; taken < pass.sources;) {
            // A prefix writes after each source.
            const u32 batch = pass.is_prefix ? 1 : least(BATCH, pass.sources - taken);
            Unit units[BATCH] = {};
#pragma unroll
            for (u32 each = 0; each < BATCH; each++)
                if (each < batch) units[each] = *(const Unit *)(places[taken + each] + at);
#pragma unroll
            for (u32 each = 0; each < BATCH; each++) {
                if (each >= batch) break;
                const Group group = bits<Group>(units[each]);
                A input[N];
                each_element<N>([&](int element) { input[element] = Format::widen(group.elements[element]); });
                if (how.op == Op::scaled_sum) each_element<N>([&](int element) { input[element] = A(unsigned_of(input[element]) * unsigned_of(factor)); });
                if (each == 0 && taken == 0) each_element<N>([&](int element) { total[element] = input[element]; });
                else combine(how.op, total, input);
            }
            taken += batch;
            if (!pass.is_prefix && taken < pass.sources) continue;

            Group result = {};
            if (is_float<A> && how.op == Op::avg) each_element<N>([&](int element) { result.elements[element] = Format::narrow(A(total[element] / A(taken))); });
            else each_element<N>([&](int element) { result.elements[element] = Format::narrow(total[element]); });
#pragma unroll 1
            for (u32 index = pass.is_prefix ? taken - 1 : 0; index < (pass.is_prefix ? taken : pass.targets); index++)
                *(Unit *)(places[pass.sources + index] + at) = bits<Unit>(result);
        }
    }
}

// The exact mean of integers, truncated. The high and the low 32 bits are summed apart, so neither
// sum overflows. It is a function of its own, to keep its registers out of the other operators' way.
template <class T> static __device__ __attribute__((noinline)) void average(Pass pass, char *const *places, u64 bytes, u32 thread) {
    using Long = long long;
#pragma unroll 1
    for (u64 at = thread * sizeof(T); at < bytes; at += THREADS * sizeof(T)) {
        Long high = 0, low = 0;
#pragma unroll 1
        for (u32 taken = 1; taken <= pass.sources; taken++) {
            const T input = *(const T *)(places[taken - 1] + at);
            high += T(-1) < T(0) ? Long(input) >> 32 : Long(u64(input) >> 32), low += u32(input);
            if (!pass.is_prefix && taken < pass.sources) continue;
            // Long division of the sum's magnitude, with digits of 32 bits.
            const Long sign = high + (low >> 32) < 0 ? -1 : 1;
            const u64 upper = sign * high + (sign * low >> 32), lower = u32(sign * low);
            const T mean = T(u64(sign) * ((upper / taken << 32) + (upper % taken << 32 | lower) / taken));
#pragma unroll 1
            for (u32 index = pass.is_prefix ? taken - 1 : 0; index < (pass.is_prefix ? taken : pass.targets); index++)
                *(T *)(places[pass.sources + index] + at) = mean;
        }
    }
}

// Runs the share of `thread`, one of THREADS, in a pass over `bytes`.
template <class Format> SYMCOLL_INLINE void run(const Pass &pass, const Operator &how, char *const *places, u64 bytes, u32 thread) {
    if constexpr (!is_float<typename Format::Wide>)
        if (how.op == Op::avg && !pass.is_copy) return average<typename Format::Stored>(pass, places, bytes, thread);
    const u64 vectors = pass.alignment % 16 ? 0 : bytes / 16 * 16, words = pass.alignment % 4 ? 0 : bytes / 4 * 4;
    if (vectors == bytes && 8 * thread >= bytes) return;
    if (pass.is_copy) {
        fan_out<detail::Vector>(pass.targets, places, 0, vectors, thread);
        if (vectors == bytes) return;
        fan_out<u32>(pass.targets, places, vectors, words, thread);
        fan_out<u8>(pass.targets, places, words, bytes, thread);
        return;
    }
    // Sixteen accumulators would not stay in registers.
    constexpr int ELEMENTS = sizeof(typename Format::Stored) == 1 ? 8 : 16 / sizeof(typename Format::Stored);
    reduce<Format, ELEMENTS>(pass, how, places, 0, vectors, thread);
    if (vectors < bytes) reduce<Format, 1>(pass, how, places, vectors, bytes, thread);
}
