// Counts the bank conflicts of a block's accesses to shared memory.
#pragma once

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "simt.h"

namespace simt {

class BankAudit {
 public:
  void record(const void* site, unsigned thread, size_t offset, size_t bytes) {
    // A warp's access is served 128 bytes of lanes at a time: in quarters if each takes 16 bytes.
    const unsigned lanes_served = kBanks * kBankBytes / std::max(bytes, kBankBytes);
    const int visit = visits_[{site, thread}]++;
    std::set<size_t>& words = requests_[{site, visit, thread / lanes_served}];
    for (size_t byte = 0; byte < bytes; byte += kBankBytes) {
      words.insert((offset + byte) / kBankBytes);
    }
  }

  // The number of words so far that met another in their bank.
  int64_t take_conflicts() {
    int64_t conflicts = 0;
    for (const auto& request : requests_) {
      std::set<size_t> used_banks;
      for (size_t word : request.second) conflicts += !used_banks.insert(word % kBanks).second;
    }
    visits_.clear();
    requests_.clear();
    return conflicts;
  }

 private:
  static constexpr size_t kBanks = 32, kBankBytes = 4;
  std::map<std::pair<const void*, unsigned>, int> visits_;
  std::map<std::tuple<const void*, int, unsigned>, std::set<size_t>> requests_;
};

}  // namespace simt
