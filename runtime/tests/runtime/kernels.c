/* CPU kernels for the runtime's tests, with the plan's calling convention. Each runs one element per grid point. */
#include <stdint.h>

#define KERNEL(name) void name(const uint64_t *p, uint64_t first, uint64_t end, uint8_t *scratch)
#define POINTS for (uint64_t i = first; i < end; i++)
#define ARRAY(n) ((int32_t *)p[n])

KERNEL(add) { POINTS ARRAY(2)[i] = ARRAY(0)[i] + ARRAY(1)[i]; }

/* Parameters: table, indices, result, the table's length, status, fault. */
KERNEL(take) {
  POINTS {
    if ((uint64_t)ARRAY(1)[i] < p[3]) ARRAY(2)[i] = ARRAY(0)[ARRAY(1)[i]];
    else *(volatile uint32_t *)p[4] = p[5];
  }
}

/* Adds 1 to each element, by way of the scratch memory, so that a point run twice or a shared scratch shows. */
KERNEL(bump) {
  volatile int32_t *cell = (volatile int32_t *)scratch;
  POINTS {
    *cell = ARRAY(0)[i];
    for (int spin = 0; spin < 20; spin++) *cell += 0;
    ARRAY(0)[i] = *cell + 1 + (uint64_t)scratch % 64;
  }
}

/* Doubles each element, taken as the bits of a float. */
KERNEL(twice) { POINTS ((float *)p[1])[i] = ((float *)p[0])[i] * 2; }

#ifdef VALUE
KERNEL(value) { POINTS ARRAY(0)[i] = VALUE; }
#endif
