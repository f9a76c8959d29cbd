// Runs every variant in the device header. Each rank is one block, and talks to the next rank.
#include "symcoll.hpp"

using namespace symcoll;

// How many checks have passed, and the line of one that has not.
struct Tally { u64 passed, failed_line; };
#define CHECK(condition) ((condition) ? (void)atomicAdd(&tally->passed, 1ull) : (void)(tally->failed_line = __LINE__))

struct Half { u16 bits; };

struct Memory {
    alignas(16) u8 inbox[2048], outbox[2048], fetched[2048];
    u64 barrier, signal;
    int narrow_signal;
    alignas(8) u8 elements[32];
};

// The default context behind the same calls as an explicit one.
struct ByDefault {
#define BY_GROUP(name) template <class G, class... A> __device__ void name(A... a) const { symcoll::name<G>(a...); }
#define BY_THREAD(name) template <class... A> __device__ auto name(A... a) const { return symcoll::name(a...); }
    BY_GROUP(put) BY_GROUP(put_nbi) BY_GROUP(get) BY_GROUP(get_nbi) BY_GROUP(put_signal) BY_GROUP(put_signal_nbi) BY_GROUP(fence) BY_GROUP(quiet)
    BY_THREAD(remote) BY_THREAD(signal_op) BY_THREAD(signal_fetch) BY_THREAD(wait) BY_THREAD(wait_until) BY_THREAD(test)
    BY_THREAD(wait_until_all) BY_THREAD(wait_until_any) BY_THREAD(wait_until_some) BY_THREAD(test_all) BY_THREAD(test_any) BY_THREAD(test_some)
};

struct Test {
    Context team;
    Memory *own;
    Tally *tally;
    int next, previous;
    u64 barriers, rounds;

    __device__ __noinline__ void barrier() {
        __syncthreads();
        barriers += team.size;
        if (threadIdx.x == 0) {
            for (int peer = 0; peer < team.size; peer++) team.signal_op(&own->barrier, 1, Signal::add, peer);
            team.wait_until(&own->barrier, Cmp::ge, barriers);
        }
        __syncthreads();
    }

    __device__ u8 byte(int rank, u32 at) const { return 1 + (rank * 31 + rounds * 7 + at) % 250; }

    __device__ __noinline__ void prepare() {
        barrier();
        rounds++;
        for (u32 at = threadIdx.x; at < 2048; at += blockDim.x) own->inbox[at] = own->fetched[at] = 0, own->outbox[at] = byte(team.rank, at);
        barrier();
    }

    __device__ __noinline__ void arrived(const u8 *bytes, u32 start, u32 end, int sender) const {
        bool is_right = true;
        for (u32 at = threadIdx.x; at < 2048; at += blockDim.x) is_right &= bytes[at] == (at >= start && at < end ? byte(sender, at) : 0);
        is_right = __syncthreads_and(is_right);
        if (threadIdx.x == 0) CHECK(is_right);
    }

    template <class T, class Group, class Calls> __device__ __noinline__ void transfers(Calls calls) {
        constexpr u32 SIZE = detail::SIZE<T>, COUNT = 131;
        const bool takes_part = threadIdx.x == Group::index();
#pragma unroll 1
        for (u32 form = 0; form < 4; form++) {
            const u32 start = form * SIZE, end = start + COUNT * SIZE;
            T *inbox = (T *)(own->inbox + start), *outbox = (T *)(own->outbox + start), *fetched = (T *)(own->fetched + start);
            prepare();
            if (takes_part && form == 0) calls.template put<Group>(inbox, outbox, COUNT, next), calls.template fence<Group>();
            if (takes_part && form == 1) calls.template put_nbi<Group>(inbox, outbox, COUNT, next), calls.template quiet<Group>();
            if (form < 2 && threadIdx.x == 0) calls.signal_op(&own->signal, rounds, Signal::set, next);
            if (takes_part && form == 2) calls.template put_signal<Group>(inbox, outbox, COUNT, &own->signal, 1, Signal::add, next);
            if (takes_part && form == 3) calls.template put_signal_nbi<Group>(inbox, outbox, COUNT, &own->narrow_signal, int(rounds), Signal::set, next);
            if (threadIdx.x == 0) form < 3 ? calls.wait_until(&own->signal, Cmp::eq, rounds) : calls.wait_until(&own->narrow_signal, Cmp::eq, int(rounds));
            __syncthreads();
            arrived(own->inbox, start, end, previous);

            if (takes_part && form % 2 == 0) calls.template get<Group>(fetched, outbox, COUNT, next);
            if (takes_part && form % 2 == 1) calls.template get_nbi<Group>(fetched, outbox, COUNT, next), calls.template quiet<Group>();
            __syncthreads();
            arrived(own->fetched, start, end, next);
        }
    }

    template <class T, class Calls> __device__ __noinline__ void waits(Calls calls) {
        T *elements = (T *)own->elements;
        barrier();
        if (threadIdx.x < 4) elements[threadIdx.x] = 0;
        barrier();
        if (threadIdx.x != 0) return;
        T values[4] = {1, 2, 3, 4}, seen;
        for (int at = 0; at < 4; at++) atomic_ref<T>(*calls.remote(elements + at, next)).store(values[at]);
        const int status[4] = {0, 1, 0, 0}, everything[4] = {1, 1, 1, 1};
        const Set<T> all{elements, 4}, masked{elements, 4, status}, none{elements, 4, everything};
        u64 indices[4];
        CHECK(calls.wait(elements, 0) && calls.wait_until(elements + 1, Cmp::gt, 1, &seen) && seen == 2);
        CHECK(calls.wait_until_any(all, Cmp::ge, 4) == 3 && calls.wait_until_all(all, Cmp::eq, values) && calls.wait_until_all(all, Cmp::le, 4));
        CHECK(calls.wait_until_some(masked, Cmp::lt, 4, indices) == 2 && indices[0] == 0 && indices[1] == 2);
        values[2] = 9;
        CHECK(calls.wait_until_any(all, Cmp::ne, values) == 2 && calls.wait_until_some(all, Cmp::eq, values, indices) == 3);
        CHECK(calls.wait_until_all(none, Cmp::eq, 7) && calls.wait_until_any(none, Cmp::eq, 7) == NONE && !calls.wait_until_some(none, Cmp::eq, 7, indices));
        CHECK(calls.test(elements, Cmp::eq, 1) && !calls.test(elements, Cmp::ne, 1) && calls.signal_fetch(elements + 3) == 4);
        CHECK(calls.test_all(masked, Cmp::ne, 2) && !calls.test_all(all, Cmp::eq, values) && calls.test_any(masked, Cmp::eq, 2) == NONE);
        CHECK(calls.test_any(all, Cmp::lt, values) == 2 && calls.test_some(all, Cmp::gt, 2, indices) == 2 && calls.test_some(masked, Cmp::ge, values, indices) == 2);
    }

    template <class T, Order O, Scope S> __device__ __noinline__ void sequence(T *element) {
        atomic_ref<T, O, S> atomic(*element);
        T wrong = 5, right = 7;
        atomic.store(5);
        bool is_right = atomic.exchange(7) == 5 && !atomic.compare_exchange(wrong, 1) && wrong == 7 && atomic.compare_exchange(right, 9);
        is_right &= atomic.fetch_add(4) == 9 && atomic.fetch_sub(1) == 13 && atomic.fetch_min(10) == 12 && atomic.fetch_max(12) == 10;
        if constexpr (!is_float<T>) is_right &= atomic.fetch_and(10) == 12 && atomic.fetch_or(3) == 8 && atomic.fetch_xor(7) == 11;
        CHECK(is_right && atomic.load() == 12);
    }

    template <class T, Order O, Scope... S> __device__ void scopes(T *shared) {
        T *places[3] = {(T *)own->elements + 1, team.remote((T *)own->elements, next), shared};
#pragma unroll 1
        for (T *place : places) (sequence<T, O, S>(place), ...);
    }

    template <class T, Order... O> __device__ void orders(T *shared) {
        (scopes<T, O, Scope::work_item, Scope::sub_group, Scope::work_group, Scope::device, Scope::system>(shared), ...);
    }

    template <class T> __device__ void atomics() {
        __shared__ T shared;
        T *total = (T *)own->elements + 2;
        barrier();
        if (threadIdx.x == 0) {
            orders<T, Order::relaxed, Order::acquire, Order::release, Order::acq_rel, Order::seq_cst>(&shared);
            shared = *total = 0;
        }
        barrier();
        atomic_ref<T, Order::relaxed, Scope::work_group>(shared).fetch_add(1);
        atomic_ref<T>(*team.remote(total, 0)).fetch_add(1);
        barrier();
        if (threadIdx.x == 0) CHECK(shared == T(blockDim.x) && atomic_ref<T>(*team.remote(total, 0)).load() == T(blockDim.x * team.size));
    }

    template <class... T> __device__ void every_transfer() {
        ((transfers<T, Thread>(team), transfers<T, Wavefront>(team), transfers<T, WorkGroup>(team)), ...);
    }

    template <class... T> __device__ void every_wait() { (waits<T>(team), ...); }
    template <class... T> __device__ void every_atomic() { (atomics<T>(), ...); }
};

extern "C" __global__ void make_default(Context team) { default_context = team; }

// Three kernels, as the compiler's time grows faster than a kernel's size.
#define KERNEL(name) extern "C" __global__ void name(Context team, Memory *own, Tally *tally)
#define TEST Test{team, own, tally, (team.rank + 1) % team.size, (team.rank + team.size - 1) % team.size, 0, 0}

KERNEL(every_transfer) {
    Test test = TEST;
    test.every_transfer<void, char, signed char, u8, short, u16, int, u32, long, unsigned long, long long, u64, Half, float, double>();
    test.transfers<float, Thread>(ByDefault{}), test.transfers<Half, Wavefront>(ByDefault{}), test.transfers<void, WorkGroup>(ByDefault{});
    test.barrier();
}

KERNEL(every_wait) {
    Test test = TEST;
    test.every_wait<signed char, u8, short, u16, int, u32, long long, u64, float, double>();
    test.waits<u64>(ByDefault{});
    test.barrier();
}

KERNEL(every_atomic) {
    Test test = TEST;
    test.every_atomic<int, u32, long long, u64, float, double>();
    test.barrier();
}
