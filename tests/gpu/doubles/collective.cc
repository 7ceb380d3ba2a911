#include "tests/gpu/doubles/collective.h"

#include <algorithm>
#include <vector>

namespace poseidon::doubles {
namespace {

std::string signature_of(const Collective& collective) {
  return std::string(function_of(collective.kind)) + "(count " + std::to_string(collective.count) + ", type " +
         std::to_string(collective.type) + ", root " + std::to_string(collective.root) + ")";
}

/// As in a ring, where each run of values starts at another rank; here it goes backwards too.
template <class Value>
void sum_into(Bytes out, const std::vector<ConstBytes>& terms, std::size_t offset_bytes) {
  constexpr std::size_t run_bytes = 1024;
  const std::size_t ranks = terms.size();
  for (std::size_t at = 0; at < out.size(); at += sizeof(Value)) {
    std::size_t rank = (offset_bytes + at) / run_bytes % ranks;
    Value sum = -Value{0};
    for (std::size_t turn = 0; turn < ranks; ++turn) {
      rank = (rank == 0 ? ranks : rank) - 1;
      Value term;
      std::memcpy(&term, terms[rank].data() + offset_bytes + at, sizeof(term));
      sum += term;
    }
    std::memcpy(out.data() + at, &sum, sizeof(sum));
  }
}

}  // namespace

const char* function_of(Kind kind) {
  if (kind == Kind::allreduce) return "ncclAllReduce";
  if (kind == Kind::reduce_scatter) return "ncclReduceScatter";
  return kind == Kind::allgather ? "ncclAllGather" : "ncclBroadcast";
}

void post(const Collective& collective, const Inbox& inbox) {
  const std::string head = signature_of(collective) + "\n";
  inbox.post(collective.number, bytes_of(head), collective.sent);
}

std::string finish(const Collective& collective, const Inbox& inbox, int rank, int ranks) {
  const std::string mine = signature_of(collective);
  std::vector<ByteString> letters(ranks);
  std::vector<ConstBytes> bodies(ranks);
  for (int writer = 0; writer < ranks; ++writer) {
    letters[writer] = inbox.take(collective.number, writer);
    const std::string_view text = text_of(letters[writer]);
    const std::string theirs(text.substr(0, text.find('\n')));
    if (theirs != mine) {
      return "the ranks' collectives differ: number " + std::to_string(collective.number) + " is " + mine +
             " on rank " + std::to_string(rank) + " but " + theirs + " on rank " + std::to_string(writer);
    }
    bodies[writer] = ConstBytes(letters[writer]).subspan(mine.size() + 1);
  }
  const Bytes out = collective.received;
  if (out.empty()) return {};
  if (collective.kind == Kind::broadcast) {
    std::memcpy(out.data(), bodies[collective.root].data(), out.size());
  } else if (collective.kind == Kind::allgather) {
    const std::size_t share = out.size() / ranks;
    for (int writer = 0; writer < ranks; ++writer) std::memcpy(&out[writer * share], bodies[writer].data(), share);
  } else {
    const std::size_t offset_bytes = collective.kind == Kind::reduce_scatter ? rank * out.size() : 0;
    (collective.value_bytes == sizeof(double) ? sum_into<double> : sum_into<float>)(out, bodies, offset_bytes);
  }
  return {};
}

}  // namespace poseidon::doubles
