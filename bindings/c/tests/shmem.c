/* shmem.h. It is both C11 and C++, and so tests the generic routines and the overloads. Up to 8 PEs. */
#include <pthread.h>
#include <shmem.h>
#include <sys/wait.h>
#include <unistd.h>

#include "expect.h"

static int me, pes, next, previous;
static int initialised = 42, written_by_child;
static const long constant = 77;
static char large[3 << 20];

#define TRANSFERS(name, T) \
    { \
        static T source[16], dest[16]; \
        EACH(i, 16) source[i] = (T)(me + i), dest[i] = 0; \
        shmem_barrier_all(); \
        shmem_put(dest, source, 2, next); \
        shmem_ctx##name##_p(SHMEM_CTX_DEFAULT, dest + 2, 9, next); \
        shmem_ibput(SHMEM_CTX_DEFAULT, dest + 4, source, 3, 5, 2, 2, next); \
        shmem_iget(dest + 12, source + 1, 2, 3, 2, next); \
        shmem_barrier_all(); \
        EXPECT(dest[1] == (T)(previous + 1) && dest[2] == 9 && dest[6] == 0 && dest[8] == (T)(previous + 6)); \
        EXPECT(dest[14] == (T)(next + 4) && shmem_g((const T *)source + 3, next) == (T)(next + 3)); \
        EXPECT(shmem_max_reduce(SHMEM_TEAM_WORLD, dest, source, 1) == 0 && dest[0] == (T)(pes - 1)); \
        /* The least of 1 and -1 shows whether the type is taken as signed. */ \
        dest[0] = (T)(me ? -1 : 1); \
        EXPECT(shmem_min_reduce(SHMEM_TEAM_WORLD, dest, dest, 1) == 0 && dest[0] == (pes > 1 && (T)-1 < 1 ? (T)-1 : 1)); \
        EXPECT(shmem_alltoalls(SHMEM_TEAM_WORLD, dest, source, 1, 2, 1) == 0 && dest[pes - 1] == (T)(pes - 1 + 2 * me)); \
    }

#define SUMS(name, T) \
    { \
        static T values[3], two; \
        values[0] = values[1] = values[2] = (T)(me + 1), two = (T)(me < 2 ? 2 : 1); \
        shmem_sum_reduce(SHMEM_TEAM_WORLD, values, values, 1); \
        shmem_sum_inscan(SHMEM_TEAM_WORLD, values + 1, values + 1, 1); \
        shmem##name##_sum_exscan(SHMEM_TEAM_WORLD, values + 2, values + 2, 1); \
        shmem_prod_reduce(SHMEM_TEAM_WORLD, &two, &two, 1); \
        EXPECT(values[0] == (T)(pes * (pes + 1) / 2) && values[1] == (T)((me + 1) * (me + 2) / 2)); \
        EXPECT(values[2] == (T)(me * (me + 1) / 2) && two == (T)(pes > 1 ? 4 : 2)); \
    }

#define ATOMICS(name, T) \
    { \
        static T counter, flags[8]; \
        T earlier, wanted[8] = {0}; \
        size_t indices[8]; \
        int status[8] = {256}; \
        shmem_atomic_inc(&counter, 0); \
        shmem_atomic_fetch_add_nbi(SHMEM_CTX_DEFAULT, &earlier, &counter, 2, 0); \
        EACH(pe, pes) shmem_atomic_set(flags + me, (T)(me + 1), pe), wanted[pe] = (T)(pe + 1); \
        shmem_wait_until_all_vector(flags, pes, NULL, SHMEM_CMP_EQ, wanted); \
        shmem_barrier_all(); \
        EXPECT(shmem_atomic_fetch(&counter, 0) == (T)(3 * pes) && earlier > 0); \
        EXPECT(shmem_test_some(flags, pes, indices, status, SHMEM_CMP_GT, 0) == (size_t)pes - 1); \
        EXPECT(shmem_wait_until_any(flags, 1, status, SHMEM_CMP_EQ, 5) == SIZE_MAX); \
        EXPECT(shmem_test_any(flags, pes, NULL, SHMEM_CMP_GE, (T)pes) == (size_t)pes - 1); \
        EXPECT(shmem_atomic_compare_swap(flags + 7, 0, 5, me) == 0 && shmem_atomic_swap(flags + 7, 6, me) == 5); \
        EXPECT(shmem_test(flags + 7, SHMEM_CMP_LE, 6) && !shmem_test(flags + 7, SHMEM_CMP_LT, 6)); \
    }

#define MASKS(name, T) \
    { \
        static T bits; \
        shmem_atomic_or(&bits, (T)(1 << me), 0); \
        shmem_barrier_all(); \
        shmem_xor_reduce(SHMEM_TEAM_WORLD, &bits, &bits, 1); \
        EXPECT(shmem_atomic_fetch_and(&bits, 1, me) == (T)((1 << pes) - 1) && shmem_atomic_fetch_xor(&bits, 3, me) == 1 && bits == 2); \
    }

/* The standard's tables, written out apart from the header's. */
#define BITWISE_AMO(X) \
    X(_uint, unsigned) X(_ulong, unsigned long) X(_ulonglong, unsigned long long) X(_int32, int32_t) X(_int64, int64_t) \
    X(_uint32, uint32_t) X(_uint64, uint64_t)
#define AMO(X) BITWISE_AMO(X) X(_int, int) X(_long, long) X(_longlong, long long) X(_size, size_t) X(_ptrdiff, ptrdiff_t)
#define RMA(X) \
    AMO(X) X(_float, float) X(_double, double) X(_longdouble, long double) X(_char, char) X(_schar, signed char) X(_short, short) \
    X(_uchar, unsigned char) X(_ushort, unsigned short) X(_int8, int8_t) X(_int16, int16_t) X(_uint8, uint8_t) X(_uint16, uint16_t)

static void every_type(void) {
    RMA(TRANSFERS)
    RMA(SUMS)
    SUMS(_complexf, symcoll_complexf)
    SUMS(_complexd, symcoll_complexd)
    AMO(ATOMICS)
    BITWISE_AMO(MASKS)
}

static void collectives(void) {
    static int source[8], dest[64];
    EACH(i, 8) source[i] = 10 * me + i;
    shmem_collect(SHMEM_TEAM_WORLD, dest, source, me);
    EACH(pe, pes) EACH(i, pe) EXPECT(dest[pe * (pe - 1) / 2 + i] == 10 * pe + i);
    shmem_fcollectmem(SHMEM_TEAM_WORLD, dest, source, sizeof(int));
    EACH(pe, pes) EXPECT(dest[pe] == 10 * pe);
    shmem_broadcast(SHMEM_TEAM_WORLD, dest, source, 2, pes - 1);
    EXPECT(dest[1] == 10 * pes - 9);

    /* More than one tile of a type that only the compiler can add. */
    enum { COUNT = 100001 };
    const long double tiny = 1.0L / (1LL << 40);
    long double *wide = (long double *)shmem_malloc(COUNT * sizeof *wide);
    EACH(i, COUNT) wide[i] = i + tiny;
    shmem_sum_reduce(SHMEM_TEAM_WORLD, wide, wide, COUNT);
    EACH(i, COUNT) EXPECT(wide[i] == pes * (i + tiny));
    shmem_free(wide);
}

static void heap(void) {
    EXPECT(!shmem_malloc(0) && !shmem_malloc(SIZE_MAX) && !shmem_calloc(SIZE_MAX, 2));
    int *blocks[20];
    EACH(i, 20) blocks[i] = (int *)shmem_align((size_t)8 << i, sizeof(int));
    EACH(i, 20) shmem_p(blocks[i], i, next);
    blocks[19] = (int *)shmem_realloc(blocks[19], 1 << 20);
    EACH(i, 20) EXPECT(*blocks[i] == i && (i == 19 || (uintptr_t)blocks[i] % ((size_t)8 << i) == 0));
    EXPECT(!shmem_realloc(blocks[0], SIZE_MAX) && shmem_addr_accessible(blocks[0], next) && !shmem_addr_accessible(blocks, next));
    int *theirs = (int *)shmem_ptr(blocks[18], next), is_near = shmem_team_translate_pe(SHMEM_TEAM_WORLD, next, SHMEM_TEAM_SHARED) >= 0;
    EXPECT(is_near ? *theirs == 18 : !theirs);
    EACH(i, 20) shmem_free(blocks[i]);
    EXPECT(!shmem_addr_accessible(blocks[3], me));
}

static void teams(void) {
    static int from;
    shmem_team_t reversed, row, column, same;
    shmem_team_config_t config = {3};
    shmem_ctx_t ctx;
    EXPECT(shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, pes + 1, NULL, 0, &row) && row == SHMEM_TEAM_INVALID);
    EXPECT(shmem_team_split_2d(SHMEM_TEAM_WORLD, -1, NULL, 0, &row, NULL, 0, &column) && shmem_team_my_pe(row) == -1);
    EXPECT(!shmem_team_split_strided(SHMEM_TEAM_WORLD, pes - 1, -1, pes, &config, SHMEM_TEAM_NUM_CONTEXTS, &reversed));
    config.num_contexts = 0;
    EXPECT(!shmem_team_get_config(reversed, SHMEM_TEAM_NUM_CONTEXTS, &config) && config.num_contexts == 3);
    EXPECT(!shmem_team_create_ctx(reversed, 0, &ctx) && !shmem_ctx_get_team(ctx, &same) && same == reversed);
    shmem_p(ctx, &from, me, me);
    shmem_ctx_destroy(ctx);
    shmem_sync(reversed);
    EXPECT(from == pes - 1 - me && shmem_team_my_pe(reversed) == from);
    shmem_team_destroy(reversed);
    /* Finalisation destroys these two. */
    EXPECT(!shmem_team_split_2d(SHMEM_TEAM_WORLD, 2, NULL, 0, &row, NULL, 0, &column));
    EXPECT(shmem_team_my_pe(row) == me % 2 && shmem_team_translate_pe(column, 0, SHMEM_TEAM_WORLD) == me % 2);
}

static uint64_t signals;

static void *signal_often(void *unused) {
    EACH(i, 1000) shmem_signal_add(&signals, 1, next);
    return unused;
}

static void threads_and_locks(void) {
    static long lock, total;
    pthread_t thread;
    pthread_create(&thread, NULL, signal_often, NULL);
    signal_often(NULL);
    EXPECT(shmem_signal_wait_until(&signals, SHMEM_CMP_GE, 2000) == 2000 && shmem_signal_fetch(&signals) == 2000);
    pthread_join(thread, NULL);

    EACH(i, 50) {
        if (i % 2 || shmem_test_lock(&lock)) shmem_set_lock(&lock);
        shmem_p(&total, shmem_g(&total, 0) + 1, 0);
        shmem_clear_lock(&lock);
    }
    shmem_barrier_all();
    EXPECT(shmem_g(&total, 0) == 50 * pes);
}

static void in_child(void) { written_by_child = 1; }

static void globals(void) {
    EXPECT(shmem_g(&initialised, next) == 42 && shmem_g(&constant, next) + shmem_atomic_fetch(&constant, next) == 2 * 77 && shmem_g(large + sizeof large - 1, next) == 5);
    shmem_barrier_all();
    pid_t child = fork();
    if (child == 0) {
        usleep(20000);
        large[0] = 1;
        _exit(initialised != 42 || !written_by_child);
    }
    initialised = 43;
    int status;
    EXPECT(waitpid(child, &status, 0) == child && status == 0 && !written_by_child && !large[0]);
}

int main(void) {
    int level, is_on;
    large[sizeof large - 1] = 5;
    pthread_atfork(NULL, NULL, in_child);
    EXPECT(shmem_init_thread(SHMEM_THREAD_MULTIPLE, &level) == 0 && level == SHMEM_THREAD_MULTIPLE);
    me = shmem_my_pe(), pes = shmem_n_pes(), next = (me + 1) % pes, previous = (me + pes - 1) % pes;
    globals();
    shmem_init();
    every_type();
    collectives();
    shmem_finalize();
    heap();
    teams();
    threads_and_locks();
    shmem_finalize();

    shmem_query_initialized(&is_on);
    EXPECT(!is_on && initialised == 43);
    initialised = me;
    shmem_init();
    EXPECT(shmem_g(&initialised, next) == next);
    shmem_finalize();
    return 0;
}
