// Stands for another library's kernel. Each block holds its SM until words[0] is set, or for about
// five seconds, and meanwhile shows a 1 in a word of its own.

extern "C" __global__ void hold_sms(volatile unsigned *words) {
  words[1 + blockIdx.x] = 1;
  const long long start = clock64();
  while (words[0] == 0 && clock64() - start < 10'000'000'000) __nanosleep(100'000);
  words[1 + blockIdx.x] = 0;
}
