// Interprets a collective that the host has recorded. The algorithms are in symcoll-collectives.
//
// Block b of each rank is a *channel*. It works with block b of its peers, on its own slices of the
// buffers, through its own call queue. Its call counter is in device memory, so a graph can be replayed.
//
// A hundred instructions of one thread take as long as a memory access. So the host precomputes what
// it can, and the rest is spread over many threads.
#pragma once

#include "pass.hpp"

constexpr u32 QUEUE_DEPTH = 8, RUN_AHEAD = 4, POSTED = 1, FAILED = 0xff;
constexpr u32 MAX_STEPS = 56, MAX_PLACES = 128;

// The words that a rank posts to each peer for a call. Each carries the call's number in its top 16
// bits, so that they need no order among themselves.
enum Field : u32 { STAGE, SIGNATURE, INPUT = SIGNATURE + 4, OUTPUT, FIELDS = 8 };
constexpr u64 PAYLOAD = (1ull << 48) - 1;

// The value of `Channel::Counts::agreed` after a failed call.
constexpr u64 CHANNEL_FAILED = ~0ull;

struct Channel {
    struct alignas(16) Counts {
        u64 calls;
        // Every peer has posted the calls up to this one, and with the same signatures.
        u64 agreed;
    } counts;
    alignas(256) u64 entries[QUEUE_DEPTH][MAX_RANKS][FIELDS];
    // An eager buffer for each entry follows.
};

// The layouts from here on match `layout.rs`, which describes them.
struct alignas(16) Step {
    enum Kind : u8 { end, copy, reduce, prefix, signal, release, wait, choose } kind;
    u8 first, second, place;
    u32 thread_and_flags;
    u64 amount;
};

enum Base : u32 { PEER_OUTPUTS = MAX_RANKS, OWN = 2 * MAX_RANKS, EAGER };

struct Program {
    Context context;
    char *own_channels;
    u64 number;
    u32 channel_bytes, eager_bytes;
    Operator reduction;
    u64 direct_slice, staged_slice, staged_slices;
    u64 staged_start;
    char *channels[MAX_RANKS];
    u64 signature[4];
    u64 descriptors[2][MAX_RANKS];
    Step steps[MAX_STEPS];
    u64 limits[MAX_STEPS];
    u64 places[MAX_PLACES];
};

// What a block's threads share.
struct BlockState {
    Step steps[MAX_STEPS];
    // The bytes of each pass in the current slice, and the addresses of its places there.
    u64 bytes[MAX_STEPS];
    char *places[MAX_PLACES];
    u64 descriptors[2 * MAX_RANKS];
};

#if defined(__CUDA_ARCH__)
// Without this, taking the parameter's address would copy it for every thread.
#define BY_VALUE __grid_constant__

// Forces ordinary loads. Constant-memory loads from different addresses are serialised within a warp.
SYMCOLL_INLINE const Program *as_memory(const Program *program) {
    asm("" : "+l"(program));
    return program;
}
#else
#define BY_VALUE
SYMCOLL_INLINE const Program *as_memory(const Program *program) { return program; }
#endif

// The rare paths are functions of their own. A kernel starts with a cold instruction cache, so its
// time is mostly the length of the code that it passes through.
#define RARE static __device__ __attribute__((noinline))

SYMCOLL_INLINE bool has_arrived(u64 word, u64 call, u32 least) { return u16(word >> 48) == u16(call) && (word & PAYLOAD) >= least; }

// The slow path of a wait for a word of `peer`. It returns the last value seen, even if the team fails.
RARE u64 wait_slow(const Program *program, const u64 *word, u32 peer, u64 call, u32 least) {
    u64 seen;
    auto look = [&] { return has_arrived(seen = atomic_ref<u64, Order::acquire>(*word).load(), call, least); };
    program->context.spin(peer, look, [] { return detail::Unmet{}; }, program->signature[0], program->number);
    return seen;
}

// Reports to the host that the peer has failed, or else the two signatures that differ.
RARE void report(const Program *program, const u64 (*entries)[FIELDS], u32 peer, u64 call, bool has_given_up) {
    const Context &context = program->context;
    if (has_given_up) context.fail(detail::Status::peer_failed);
    if (detail::Relaxed<u64>(context.heap->has_failed).exchange(1)) return;
    detail::Status &status = *context.status;
#pragma unroll 1
    for (u32 index = 0; index < 8; index++) {
        // A rank posts all its words at about the same time, so a bounded wait is enough.
        const u64 *word = &entries[index < 4 ? context.rank : peer][SIGNATURE + index % 4];
        u64 seen, looks = 0;
        do seen = detail::Relaxed<u64>(*word).load();
        while (!has_arrived(seen, call, 0) && ++looks < 1 << 20);
        status.details[1 + index] = seen & PAYLOAD;
    }
    status.details[0] = peer, status.call[0] = status.details[1], status.call[1] = program->number;
    atomic_ref<u64, Order::release>(status.problem).store(detail::Status::mismatch);
}

// A call that has failed leaves the ranks' counters out of step, so every later one must fail too.
RARE void fail_call(const Program *program, Channel *channel) {
    channel->counts.agreed = CHANNEL_FAILED;
    program->context.fail(detail::Status::peer_failed);
}

class Interpreter {
    const Program &program;
    BlockState &state;
    Channel &own = *(Channel *)(program.own_channels + blockIdx.x * program.channel_bytes);
    // Each of the first threads posts and waits for one word of one rank.
    const u32 peer = threadIdx.x / FIELDS, field = threadIdx.x % FIELDS;
    const bool has_word = peer < u32(program.context.size) && field <= OUTPUT;
    const bool has_peer = has_word && peer != u32(program.context.rank);
    u64 call, agreed;
    // The word that this thread posts, unless that is the stage, and its address in the peer's first entry.
    u64 payload = 0, *outbox;
    bool is_posted = false, has_published = true;

    SYMCOLL_INLINE void post(u64 value) const {
        detail::Relaxed<u64>(outbox[u32(call) % QUEUE_DEPTH * MAX_RANKS * FIELDS]).store(call << 48 | value);
    }

    // Waits for this thread's word of call `of`: for `stage`, for a descriptor, or for a signature word,
    // which must equal `expected`. It returns false if the team has failed.
    SYMCOLL_INLINE bool sync(u64 of, u32 stage, u64 expected) {
        const auto *entries = own.entries[u32(of) % QUEUE_DEPTH];
        const u32 least = field == STAGE ? stage : 0;
        u64 word;
        u32 looks = 0;
#pragma unroll 1
        do word = atomic_ref<u64, Order::acquire>(entries[peer][field]).load();
        while (!has_arrived(word, of, least) && ++looks < 256);
        if (looks == 256 && !has_arrived(word = wait_slow(&program, &entries[peer][field], peer, of, least), of, least)) return false;
        word &= PAYLOAD;
        if (field >= INPUT) {
            has_published = word != 0;
            state.descriptors[(field - INPUT) * MAX_RANKS + peer] = word;
        } else if (field == STAGE ? word == FAILED : word != expected) {
            report(&program, entries, peer, of, field == STAGE);
            return false;
        }
        return true;
    }

    // Starts the next call, once its entry and eager buffer are free.
    SYMCOLL_INLINE bool begin() {
        is_posted = false;
        if (++call - agreed <= RUN_AHEAD) return true;
        __syncthreads();
        const u64 *posted = own.entries[u32(++agreed) % QUEUE_DEPTH][program.context.rank];
        return !__syncthreads_or(has_peer && !sync(agreed, POSTED, posted[field] & PAYLOAD));
    }

    // Computes the addresses and length of every pass for the slice that starts at byte `shift`.
    SYMCOLL_INLINE void resolve(u64 place, u64 amount, u64 limit, u64 shift) const {
        if (threadIdx.x < MAX_PLACES) {
            const u32 base = place & 0xff;
            const u64 eager = blockIdx.x * program.channel_bytes + u32(call) % QUEUE_DEPTH * program.eager_bytes;
            state.places[threadIdx.x] = (char *)((place >> 8) + (base == EAGER ? eager : shift) + (base < OWN ? state.descriptors[base] : 0));
            if (threadIdx.x < MAX_STEPS) state.bytes[threadIdx.x] = limit > shift ? least(amount, limit - shift) : 0;
        }
        __syncthreads();
    }

  public:
    SYMCOLL_INLINE Interpreter(const Program &program, BlockState &state) : program(program), state(state) {}

    // Returns false if the team has failed.
    template <class Format> SYMCOLL_INLINE bool execute() {
        // These loads all overlap.
        const Channel::Counts counts = own.counts;
        const Program &lists = *as_memory(&program);
        u64 place = 0, amount = 0, limit = 0;
        if (threadIdx.x < MAX_PLACES) place = lists.places[threadIdx.x];
        if (threadIdx.x < MAX_STEPS) limit = lists.limits[threadIdx.x], amount = (state.steps[threadIdx.x] = lists.steps[threadIdx.x]).amount;
        if (has_word) {
            if (field != STAGE) payload = *(field < INPUT ? &lists.signature[field - SIGNATURE] : &lists.descriptors[field - INPUT][peer]);
            outbox = &((Channel *)(lists.channels[peer] + blockIdx.x * program.channel_bytes))->entries[0][program.context.rank][field];
        }
        call = counts.calls, agreed = counts.agreed;

        bool is_direct = program.staged_start > 0;
        u64 slice = blockIdx.x;
        if (agreed == CHANNEL_FAILED || !begin()) return false;
        resolve(place, amount, limit, slice * program.staged_slice);
#pragma unroll 1
        for (u32 next = 0;;) {
            const Step step = state.steps[next++];
            if (step.kind >= Step::copy && step.kind <= Step::prefix) {
                // Small passes start at different threads, so that they run side by side.
                const u32 thread = (threadIdx.x - step.thread_and_flags) % THREADS, alignment = step.thread_and_flags >> 16;
                const Pass pass{step.first, step.second, alignment, step.kind == Step::copy, step.kind == Step::prefix};
                run<Format>(pass, program.reduction, state.places + step.place, state.bytes[next - 1], thread);
            } else if (step.kind == Step::wait) {
                const bool is_awaited = has_peer && step.first <= peer && peer < step.second;
                if (__syncthreads_or(is_awaited && !sync(call, step.amount, payload))) return false;
                if (step.second - step.first == program.context.size && agreed + 1 == call) agreed = call;
            } else if (step.kind == Step::signal || step.kind == Step::release) {
                if (has_word && field != STAGE && !is_posted) post(payload);
                is_posted = true;
                if (step.kind == Step::release) __syncthreads();
                if (has_peer && field == STAGE) {
                    if (step.kind == Step::release) machine::fence<Order::release, Scope::system>();
                    post(step.amount);
                }
            } else if (step.kind == Step::choose) {
                is_direct = !__syncthreads_or(!has_published);
                if (is_direct) resolve(place, amount, limit, slice * program.direct_slice);
                else next = program.staged_start;
            } else if (!is_direct && (slice += gridDim.x) < program.staged_slices) {
                __syncthreads();
                if (!begin()) return false;
                resolve(place, amount, limit, slice * program.staged_slice);
                next = program.staged_start;
            } else {
                break;
            }
        }
        if (threadIdx.x == 0) own.counts = {call, agreed};
        return true;
    }

    // The caller may now overwrite the buffers that it published, so a peer that is reading them must fail too.
    SYMCOLL_INLINE void give_up() const {
        if (is_posted && has_peer && field == STAGE) post(FAILED);
        // After this barrier, the thread that found the problem has reported it.
        __syncthreads();
        if (threadIdx.x == 0) fail_call(&program, &own);
    }
};

// With one type each, the kernels keep their state in registers.
#define KERNEL(type, ...)                                                                                      \
    extern "C" __global__ void __launch_bounds__(THREADS, 2) collective_##type(const BY_VALUE Program program) { \
        __shared__ BlockState state;                                                                           \
        Interpreter interpreter(program, state);                                                               \
        if (!interpreter.execute<__VA_ARGS__>()) interpreter.give_up();                                        \
    }

KERNEL(i8, Native<signed char>)
KERNEL(u8, Native<u8>)
KERNEL(i16, Native<short>)
KERNEL(u16, Native<u16>)
KERNEL(i32, Native<int>)
KERNEL(u32, Native<u32>)
KERNEL(i64, Native<long long>)
KERNEL(u64, Native<u64>)
KERNEL(f8e4m3, Fp8<3, 0x7f>)
KERNEL(f8e5m2, Fp8<2, 0x7c>)
KERNEL(f16, Half)
KERNEL(bf16, BFloat16)
KERNEL(f32, Native<float>)
KERNEL(f64, Native<double>)
