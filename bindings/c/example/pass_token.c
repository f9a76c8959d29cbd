/* Each PE adds its number to a token, and passes it on: oshrun -np 4 ./pass_token */
#include <shmem.h>
#include <stdio.h>

static long token;
static uint64_t arrived;

int main(void) {
    shmem_init();
    int me = shmem_my_pe(), pes = shmem_n_pes();

    if (me > 0) shmem_signal_wait_until(&arrived, SHMEM_CMP_EQ, 1);
    long total = token + me;
    shmem_put_signal(&token, &total, 1, &arrived, 1, SHMEM_SIGNAL_SET, (me + 1) % pes);
    if (me == 0) {
        shmem_signal_wait_until(&arrived, SHMEM_CMP_EQ, 1);
        printf("the token came back as %ld\n", token);
    }
    shmem_finalize();
    return me == 0 && token != pes * (pes - 1) / 2;
}
