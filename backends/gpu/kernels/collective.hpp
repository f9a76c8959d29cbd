// Plays a recorded collective. No algorithm is written here, only the steps that they are made of.
//
// Block b of each rank is a *lane*. It works with the same lane of its peers, on its own slices of
// the buffers, through its own ring. A lane counts its calls in device memory, so a graph can replay.
#pragma once

#include "pass.hpp"

constexpr u32 MAX_PLACES = 2 * MAX_RANKS, RING_DEPTH = 8, RUN_AHEAD = 4, POSTED = 1, FAILED = 0xff;

// The words that a rank posts to each peer for a call. Each carries the call's number in its top 16
// bits, so that they need no order among themselves.
enum Field : u32 { STAGE, SIGNATURE, INPUT = SIGNATURE + 4, OUTPUT, FIELDS = 8 };
constexpr u64 PAYLOAD = (1ull << 48) - 1;

struct Lane {
    alignas(16) u64 calls;
    // Every peer has posted the calls up to this one, and with the same signatures.
    u64 agreed;
    alignas(256) u64 entries[RING_DEPTH][MAX_RANKS][FIELDS];
    // A packet for each entry follows.
};

// An offered buffer: a segment of the heap, and an offset in it.
struct Offer { u64 segment, offset; };

// The layouts here match `layout.rs`, which describes the steps.
struct Program {
    Context context;
    u64 lane_bytes, packet_bytes;
    char *input, *output;
    u64 number;
    u64 signature[4];
    DType dtype;
    Op op;
    double factor;
    u64 direct_slice, staged_slice, staged_slices;
    // The direct steps come first, if this rank makes an offer.
    u64 staged_start;
    Offer offers[2];
    char *lanes[MAX_RANKS];
    u64 steps[224];
};

enum class StepKind : u32 { end, copy, reduce, prefix, signal, release, wait, accept };
enum Area : u32 { INPUTS, OUTPUTS, PACKETS };

class Player {
    const Program &program;
    // Where each rank's input, output and current packet are.
    char *(&areas)[3][MAX_RANKS];
    // Each of the first threads looks after one word of one peer.
    const u32 peer = threadIdx.x / FIELDS, field = threadIdx.x % FIELDS;
    const bool has_word = peer < u32(program.context.size) && field <= OUTPUT;
    u64 call, agreed;
    // What this thread posts, apart from the stage.
    u64 payload = 0;
    bool is_posted, has_offered = true;

    SYMCOLL_INLINE Lane &lane(u32 rank) const { return *(Lane *)(program.lanes[rank] + blockIdx.x * program.lane_bytes); }
    SYMCOLL_INLINE u64 *outbox() const { return &lane(peer).entries[call % RING_DEPTH][program.context.rank][field]; }
    SYMCOLL_INLINE u64 *inbox(u64 of, u32 from) const { return lane(program.context.rank).entries[of % RING_DEPTH][from]; }

    // The low 48 bits of a word of call `of`, once it has come and is at least `least`.
    SYMCOLL_INLINE bool receive(const u64 *word, u64 of, u64 least, u64 &value) const {
        auto has_come = [&] {
            u64 seen = atomic_ref<u64, Order::acquire>(*word).load();
            value = seen & PAYLOAD;
            return u16(seen >> 48) == u16(of) && value >= least;
        };
        return program.context.spin(peer, has_come, program.signature[0], program.number);
    }

    SYMCOLL_INLINE bool disagree(u64 of) const {
        const u64 *own = inbox(of, program.context.rank) + SIGNATURE, *theirs = inbox(of, peer) + SIGNATURE;
        u64 packed[2][3] = {}, part;
#pragma unroll
        for (u32 index = 0; index < 8; index++) {
            if (!receive((index < 4 ? own : theirs) + index % 4, of, 0, part)) return false;
            u32 bit = 48 * (index % 4);
            packed[index / 4][bit / 64] |= part << bit % 64;
            if (bit % 64 > 16) packed[index / 4][bit / 64 + 1] |= part >> (64 - bit % 64);
        }
        detail::Relaxed<u64>(program.context.status->call[0]).store(packed[0][0]);
        detail::Relaxed<u64>(program.context.status->call[1]).store(program.number);
        return program.context.fail(detail::Status::mismatch, u64(peer), packed[0][0], packed[0][1], packed[0][2], packed[1][0], packed[1][1], packed[1][2]);
    }

    // This thread's part in waiting for its peer to reach `stage` of call `of`, and comparing them.
    SYMCOLL_INLINE bool meet(u64 of, u32 stage) {
        u64 value, own = payload;
        if (!receive(inbox(of, peer) + field, of, field == STAGE ? stage : 0, value)) return false;
        if (field == STAGE) return value != FAILED || program.context.fail(detail::Status::peer_failed);
        if (field >= INPUT) {
            has_offered = value != 0;
            if (of == call) areas[field - INPUT][peer] = (char *)value;
            return true;
        }
        if (of != call) own = inbox(of, program.context.rank)[field] & PAYLOAD;
        return value == own || disagree(of);
    }

    SYMCOLL_INLINE bool is_peer() const { return has_word && peer != u32(program.context.rank); }

    // Starts the next call, once its entry and packet are free.
    SYMCOLL_INLINE bool begin() {
        if (++call - agreed > RUN_AHEAD && __syncthreads_or(is_peer() && !meet(agreed + 1, POSTED))) return false;
        agreed += call - agreed > RUN_AHEAD;
        is_posted = false;
        __syncthreads();
        if (has_word && field == STAGE) areas[PACKETS][peer] = (char *)(&lane(peer) + 1) + call % RING_DEPTH * program.packet_bytes;
        __syncthreads();
        return true;
    }

    SYMCOLL_INLINE void signal(u32 stage, bool releases) {
        if (releases) __syncthreads();
        if (has_word && field == STAGE) {
            if (releases && is_peer()) machine::fence<Order::release, Scope::system>();
            detail::Relaxed<u64>(*outbox()).store(call << 48 | stage);
        } else if (has_word && !is_posted) {
            detail::Relaxed<u64>(*outbox()).store(call << 48 | payload);
        }
        is_posted = true;
    }

    SYMCOLL_INLINE bool wait(u32 first, u32 end, u32 stage) {
        if (__syncthreads_or(is_peer() && first <= peer && peer < end && !meet(call, stage))) return false;
        if (end - first == u32(program.context.size) && agreed + 1 == call) agreed = call;
        return true;
    }

    // Works on this lane's slice of a pass, whose places follow its word in the list of steps.
    SYMCOLL_INLINE void pass(const u64 *words, Pass shape, u64 shift, u64 bytes, u32 thread) const {
        __shared__ char *resolved[THREADS / MAX_PLACES][MAX_PLACES];
        char **places = resolved[threadIdx.x / MAX_PLACES];
        machine::sync_wavefront();
        if (const u32 index = thread % MAX_PLACES; index < shape.sources + shape.targets) {
            const u64 word = words[index];
            const u32 area = word >> 4 & 0xf;
            places[index] = areas[area][word & 0xf] + (word >> 8) + (area == PACKETS ? 0 : shift);
        }
        machine::sync_wavefront();
        run(shape, places, bytes, thread);
    }

  public:
    SYMCOLL_INLINE Player(const Program &program, char *(&areas)[3][MAX_RANKS]) : program(program), areas(areas) {}

    // Returns false if the team has failed.
    SYMCOLL_INLINE bool play() {
        const u32 me = program.context.rank;
        call = lane(me).calls, agreed = lane(me).agreed;
        if (has_word && field >= SIGNATURE && field < INPUT) payload = program.signature[field - SIGNATURE];
        if (has_word && field >= INPUT && program.staged_start > 0) {
            // An offer with no bytes is 1, which is no address but is not "none".
            const Offer offer = program.offers[field - INPUT];
            payload = offer.segment == NONE ? 1 : program.context.heap->segments[offer.segment].seen_at[peer] + offer.offset;
        }
        if (threadIdx.x == 0) areas[INPUTS][me] = program.input, areas[OUTPUTS][me] = program.output;

        bool is_direct = program.staged_start > 0, is_new = true;
        // Small passes follow each other round the block, so that they run side by side.
        u32 next = 0, busy = 0;
        for (u64 slice = blockIdx.x;;) {
            if (is_new && !begin()) return false;
            is_new = false;
            const u64 word = program.steps[next++], amount = word >> 24;
            const StepKind kind = StepKind(word & 0xff);
            const u32 first = word >> 8 & 0xff, second = word >> 16 & 0xff;
            if (kind == StepKind::signal || kind == StepKind::release) {
                signal(amount, kind == StepKind::release);
            } else if (kind == StepKind::wait) {
                if (!wait(first, second, amount)) return false;
            } else if (kind == StepKind::accept) {
                if (__syncthreads_or(!has_offered)) is_direct = false, next = program.staged_start;
            } else if (kind != StepKind::end) {
                const u64 shift = slice * (is_direct ? program.direct_slice : program.staged_slice);
                const u64 limit = program.steps[next], bytes = limit > shift ? least(amount, limit - shift) : 0;
                const u32 thread = (threadIdx.x - busy) % THREADS;
                const Pass shape{first, second, kind == StepKind::copy, kind == StepKind::prefix, program.dtype, program.op, program.factor};
                if (thread / MAX_PLACES * MAX_PLACES < bytes) pass(program.steps + next + 1, shape, shift, bytes, thread);
                busy += (bytes + 16 * MAX_PLACES - 1) / (16 * MAX_PLACES) * MAX_PLACES;
                next += 1 + first + second;
            } else if (!is_direct && (slice += gridDim.x) < program.staged_slices) {
                is_new = true, next = program.staged_start;
            } else {
                break;
            }
        }
        if (threadIdx.x == 0) lane(me).calls = call, lane(me).agreed = agreed;
        return true;
    }

    // The caller may now overwrite what it offered, so a peer that is still reading it must not succeed.
    SYMCOLL_INLINE void give_up() {
        if (is_posted && has_word && field == STAGE) atomic_ref<u64>(*outbox()).store(call << 48 | FAILED);
    }
};

#if defined(__CUDA_ARCH__)
// Without this, taking the program's address would copy it for every thread.
#define BY_VALUE __grid_constant__
#else
#define BY_VALUE
#endif

extern "C" __global__ void __launch_bounds__(THREADS, 2) collective(const BY_VALUE Program program) {
    __shared__ char *areas[3][MAX_RANKS];
    Player player(program, areas);
    if (!player.play()) player.give_up();
}
