// The tree along which roll calls and heartbeats go, so that no rank sends more of them as the job grows.
//
// A host's first member is its *leader*, through which the others reach other hosts, and so is a site's first. Those at
// the top of the tree talk to each other directly. In a small job, that is everybody.
#pragma once

#include <span>
#include <vector>

namespace poseidon {

/// Up to so many members, one trip to each other member is quicker than a tree's several.
constexpr int most_members_without_tree = 8;
constexpr int most_children = 4;

/// One member's neighbours in the tree.
struct Branch {
  /// Its parent, or else the other members at the top.
  std::vector<int> upper;
  std::vector<int> children;
};

/// `hosts` and `sites` have a number for each member. Member 0 is always at the top.
Branch branch_of(int member, std::span<const int> hosts, std::span<const int> sites);

/// The places that have the same number, in the order of each group's first.
std::vector<std::vector<int>> group_by(std::span<const int> numbers);

/// About how many one-way trips a roll call takes.
double roll_call_trips(int members);

}  // namespace poseidon
