// GPU twins of cells.draw, kernels.model_values and kernels.mttkrp, which document the arguments.
// ORDER and WIDTH are defined at compilation. WIDTH neighbouring threads share a cell, so that
// together they read one cache line of a factor's row.

typedef long long i64;
typedef unsigned long long u64;

#define GOLDEN 0x9E3779B97F4A7C15ULL
#define THREAD ((i64)blockIdx.x * blockDim.x + threadIdx.x)
#define THREADS ((i64)gridDim.x * blockDim.x)

__device__ i64 below(u64 seed, u64 counter, i64 limit) {
    u64 z = seed + counter * GOLDEN;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL;
    return (i64)((double)(z >> 11) / 9007199254740992.0 * (double)limit);
}

__device__ double find(const int* table, i64 slots, const i64* known, const double* values,
                       const i64* cell) {
    u64 code = 0;
    for (int k = 0; k < ORDER; k++) {
        code = (code + (u64)cell[k]) * GOLDEN;
        code ^= code >> 32;
    }
    for (i64 slot = (code * GOLDEN) >> 32; i64 row = table[slot & (slots - 1)]; slot++) {
        bool same = true;
        for (int k = 0; k < ORDER; k++) same &= known[(row - 1) * ORDER + k] == cell[k];
        if (same) return values[row - 1];
    }
    return 0.0;
}

extern "C" __global__ void draw(const int* table, const i64* known, const double* values,
                                const i64* shape, i64 slots, i64 nnz, i64 listed, i64 size,
                                i64 count, i64 seed, i64* coords, double* x) {
    for (i64 e = THREAD; e < count; e += THREADS) {
        i64 cell[ORDER], j = e % size;
        if (j < listed) {
            i64 pick = listed == nnz ? j : below(seed, e * ORDER, nnz);
            for (int k = 0; k < ORDER; k++) cell[k] = known[pick * ORDER + k];
            x[e] = values[pick];
        } else {
            u64 flat = 0;
            for (int k = 0; k < ORDER; k++) {
                cell[k] = below(seed, e * ORDER + k, shape[k]);
                flat = flat * shape[k] + cell[k];
            }
            x[e] = slots ? find(table, slots, known, values, cell) : values[flat];
        }
        for (int k = 0; k < ORDER; k++) coords[e * ORDER + k] = cell[k];
    }
}

extern "C" __global__ void model_values(const double* rows, const i64* starts, const i64* coords,
                                        i64 width, i64 count, double* m) {
    int lane = threadIdx.x % WIDTH;
    unsigned team = ((1u << WIDTH) - 1) << (threadIdx.x % 32 - lane);
    for (i64 e = THREAD / WIDTH; e < count; e += THREADS / WIDTH) {
        const double* row[ORDER];
        for (int k = 0; k < ORDER; k++) row[k] = rows + (starts[k] + coords[e * ORDER + k]) * width;
        double value = 0.0;
        for (int r = lane; r < width; r += WIDTH) {
            double product = 1.0;
            for (int k = 0; k < ORDER; k++) product *= row[k][r];
            value += product;
        }
        for (int gap = WIDTH / 2; gap; gap /= 2) value += __shfl_xor_sync(team, value, gap);
        if (lane == 0) m[e] = value;
    }
}

// Atomic additions to the few rows of a short mode would queue. So a block sums such modes in
// shared memory, which has `room` rows, and a thread sums a mode of one row in a register.
extern "C" __global__ void mttkrp(const double* rows, const i64* starts, const i64* coords,
                                  const double* y, i64 width, i64 count, i64 first, i64 last,
                                  i64 room, double* out) {
    extern __shared__ double sums[];
    int lane = threadIdx.x % WIDTH, used = 0, place[ORDER];
    i64 size[ORDER];
    for (int k = 0; k < ORDER; k++) {
        size[k] = starts[k + 1] - starts[k];
        place[k] = k >= first && k < last && used + size[k] <= room ? used : -1;
        if (place[k] >= 0) used += size[k];
    }
    for (int r = lane; r < width; r += WIDTH) {
        for (int i = threadIdx.x; i < used * WIDTH; i += blockDim.x) sums[i] = 0.0;
        __syncthreads();
        double single = 0.0;
        for (i64 e = THREAD / WIDTH; e < count; e += THREADS / WIDTH) {
            i64 id[ORDER];
            double a[ORDER];
            for (int k = 0; k < ORDER; k++) {
                id[k] = coords[e * ORDER + k];
                a[k] = rows[(starts[k] + id[k]) * width + r];
            }
            for (int k = 0; k < ORDER; k++) {
                if (k < first || k >= last) continue;
                double term = y[e];
                for (int j = 0; j < ORDER; j++) if (j != k) term *= a[j];
                if (k == ORDER - 1 && size[k] == 1) single += term;
                else if (place[k] >= 0) atomicAdd(&sums[(place[k] + id[k]) * WIDTH + lane], term);
                else atomicAdd(&out[(starts[k] - starts[first] + id[k]) * width + r], term);
            }
        }
        if (single != 0.0) {
            if (place[ORDER - 1] >= 0) atomicAdd(&sums[place[ORDER - 1] * WIDTH + lane], single);
            else atomicAdd(&out[(starts[ORDER - 1] - starts[first]) * width + r], single);
        }
        __syncthreads();
        for (int k = 0; k < ORDER; k++) {
            if (place[k] < 0) continue;
            for (int i = threadIdx.x / WIDTH; i < size[k]; i += blockDim.x / WIDTH) {
                double sum = sums[(place[k] + i) * WIDTH + lane];
                if (sum != 0.0) atomicAdd(&out[(starts[k] - starts[first] + i) * width + r], sum);
            }
        }
        __syncthreads();
    }
}
