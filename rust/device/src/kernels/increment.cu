// Adds one to a counter that no other kernel touches meanwhile.

extern "C" __global__ void te_overlap_increment(unsigned *counter) { *counter += 1; }
