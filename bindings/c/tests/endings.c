/* The ways in which an OpenSHMEM job of three PEs ends early. */
#include <math.h>
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int variable, never;
long unused_work_array[SHMEM_SYNC_SIZE] = {SHMEM_SYNC_VALUE};

int main(int count, char **words) {
    int on_stack, how = count > 1 ? *words[1] : 0;
    if (how == 'u') shmem_barrier_all();
    shmem_init();
    atexit(shmem_finalize);
    printf("flushed\n");
    int me = shmem_my_pe();
    shmem_barrier_all();
    if (how == 'g' && me == 0) shmem_global_exit(lround(atof(words[2]))) /* oshcc links libm */;
    if (how == 'g' && me == 1) sleep(1000);
    if (how == 's' && me == 0) shmem_int_p(&on_stack, 1, 1);
    if (how == 'p' && me == 0) shmem_int_atomic_inc(&variable, 3);
    if (how == 'd' && me == 0) _exit(0);
    while (how == 'm') shmem_int_sum_reduce(SHMEM_TEAM_WORLD, &variable, &variable, me == 0);
    shmem_int_wait_until(&never, SHMEM_CMP_EQ, 1);
}
