/* Averages gradients: symcoll run -n 4 -- ./average */
#include <stdio.h>
#include <stdlib.h>
#include <symcoll.h>

enum { COUNT = 1 << 20 };

static void check(symcoll_status status) {
    if (status == SYMCOLL_OK) return;
    fprintf(stderr, "%s\n", symcoll_last_error());
    exit(1);
}

int main(void) {
    symcoll_team *world;
    void *memory;
    check(symcoll_init(&world));
    check(symcoll_malloc(world, COUNT * sizeof(float), &memory));

    float *gradients = memory;
    int rank = symcoll_rank(world), size = symcoll_size(world), wrong = 0;
    for (int index = 0; index < COUNT; index++) gradients[index] = 2 * rank + 1;
    check(symcoll_allreduce(world, gradients, gradients, COUNT, SYMCOLL_F32, SYMCOLL_AVG, NULL));

    for (int index = 0; index < COUNT; index++) wrong += gradients[index] != size;
    printf("rank %d of %d: %d wrong\n", rank, size, wrong);
    check(symcoll_close(world));
    return wrong > 0;
}
