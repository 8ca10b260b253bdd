#include "harness/program.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>

namespace te_overlap::test {
namespace {

const char *const kBoardVariable = "TE_OVERLAP_TEST_BOARD";
const char *const kLaunchVariable = "TE_OVERLAP_TEST_LAUNCH";
const char *const kRankVariable = "TE_OVERLAP_TEST_RANK";

}  // namespace

std::string variable(const char *name, const char *otherwise) {
  const char *value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

std::string current_test() {
  const testing::TestInfo *test = testing::UnitTest::GetInstance()->current_test_info();
  return std::string(test->test_suite_name()) + "." + test->name();
}

bool ranks_are_programs() { return kUnderMpirun || !variable("TE_OVERLAP_TEST_WRAPPER").empty(); }

bool is_rank_program() { return !variable(kBoardVariable).empty(); }

Part own_part() {
  return {variable(kBoardVariable), variable(kLaunchVariable),
          std::stoi(variable(kRankVariable, "0"))};
}

void become_program(const Part &part, int ranks) {
  setenv(kBoardVariable, part.board.c_str(), 1);
  setenv(kLaunchVariable, part.launch.c_str(), 1);
  setenv(kRankVariable, std::to_string(part.rank).c_str(), 1);
  for (const char *name : {"GTEST_TOTAL_SHARDS", "GTEST_SHARD_INDEX"}) unsetenv(name);
  std::string command = "exec ";
  if (kUnderMpirun) {
    command += "mpirun --oversubscribe --bind-to none -n " + std::to_string(ranks) + " ";
    // CI containers run as root.
    for (const char *name : {"OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"}) {
      setenv(name, "1", 1);
    }
  }
  command += variable("TE_OVERLAP_TEST_WRAPPER") + R"( "$0" "$1" --gtest_brief=1)";
  const std::string program = std::filesystem::read_symlink("/proc/self/exe");
  const std::string filter = "--gtest_filter=" + current_test();
  execl("/bin/sh", "sh", "-c", command.c_str(), program.c_str(), filter.c_str(), nullptr);
  check_os(false, "execl");
}

}  // namespace te_overlap::test
