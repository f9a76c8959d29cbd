/* The ways in which an OpenSHMEM job of three PEs ends early. */
#include <math.h>
#include <pthread.h>
#include <shmemx.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int variable, never;
long unused_work_array[SHMEM_SYNC_SIZE] = {SHMEM_SYNC_VALUE};

static long lock;
static void *block;

static void tidy_up(void) {
    shmem_free(block);
    shmem_finalize();
    printf("tidied\n");
}

static void *synchronise(void *unused) {
    shmem_barrier_all();
    return unused;
}

int main(int count, char **words) {
    int on_stack, how = count > 1 ? *words[1] : 0;
    if (how == 'u') shmem_barrier_all();
    shmem_init();
    block = shmem_malloc(1);
    atexit(tidy_up);
    printf("flushed\n");
    int me = shmem_my_pe();
    shmem_barrier_all();
    if (how == 'g' && me == 0) shmem_global_exit(lround(atof(words[2]))) /* oshcc links libm */;
    if (how == 'g' && me == 1) sleep(1000);
    if (how == 's' && me == 0) shmem_int_p(&on_stack, 1, 1);
    if (how == 'p' && me == 0) shmem_int_atomic_inc(&variable, 3);
    if (how == 'l' && me == 0) shmem_clear_lock(&lock);
    if (how == 'l' && me == 1) signal(SIGTERM, SIG_IGN), sleep(1000);
    if (how == 't') {
        shmem_team_t team;
        shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, 3, NULL, 0, &team);
        shmem_team_destroy(team);
        shmem_team_sync(team);
    }
    while (how == 'i') {
        static float number;
        if (me == 0) shmem_float_broadcast(SHMEM_TEAM_WORLD, &number, &number, 1, 0);
        else shmem_int_broadcast(SHMEM_TEAM_WORLD, &variable, &variable, 1, 0);
    }
    if (how == 'a') shmem_align(me == 0 ? 3 : 8, 8), shmem_align(8, 8);
    if (how == 'c' && me == 0) {
        pthread_t thread;
        pthread_create(&thread, NULL, synchronise, NULL);
        synchronise(NULL);
    }
    if (how == 'd' && me == 0) _exit(0);
    while (how == 'm') shmem_int_sum_reduce(SHMEM_TEAM_WORLD, &variable, &variable, me == 0);
    shmem_int_wait_until(&never, SHMEM_CMP_EQ, 1);
}
