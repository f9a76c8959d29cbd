// A CUDA program that launches a kernel of its own, with the context that symcoll.h gives it.
#include <symcoll.h>

#include <vector>

#include "../../../examples/ring_allreduce.cu"
#include "expect.h"

int main() {
    constexpr int COUNT = 100003, BLOCKS = 4;
    symcoll_team *world, *team;
    void *inbox, *arrived, *data;
    symcoll::Context context;
    EXPECT(!symcoll_init(&world) && !symcoll_with_devices(world, "cuda", 0, &team));
    EXPECT(!symcoll_malloc(team, 2 * COUNT * sizeof(float), &inbox) && !symcoll_malloc(team, 8 * BLOCKS, &arrived));
    EXPECT(!symcoll_kernel_context(team, &context, sizeof context));

    const int size = symcoll_size(team);
    std::vector<float> values(COUNT, symcoll_rank(team) + 1);
    EXPECT(!cudaMalloc(&data, COUNT * sizeof(float)) && !cudaMemcpy(data, values.data(), COUNT * sizeof(float), cudaMemcpyDefault));
    ring_allreduce<<<BLOCKS, 256>>>(context, (float *)data, COUNT, (float *)inbox, (symcoll::u64 *)arrived);
    EXPECT(!symcoll_synchronize(team, nullptr) && !cudaMemcpy(values.data(), data, COUNT * sizeof(float), cudaMemcpyDefault));
    for (float sum : values) EXPECT(sum == size * (size + 1) / 2);
    EXPECT(!symcoll_close(team) && !symcoll_close(world));
}
