// Stands for another library's kernel. Each block holds its SM until words[0] is set, or for about
// five seconds, and meanwhile shows a 1 in a word of its own.
// The blocks come in pairs, so that the SMs that are left can take a cluster.

extern "C" __global__ void __cluster_dims__(2, 1, 1) hold_sms(volatile unsigned *words) {
  words[1 + blockIdx.x] = 1;
  const long long start = clock64();
  while (words[0] == 0 && clock64() - start < 10'000'000'000) __nanosleep(100'000);
  words[1 + blockIdx.x] = 0;
}
