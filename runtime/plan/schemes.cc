#include "runtime/plan/schemes.h"

#include "allreduce/allreduce.h"
#include "ps/ps.h"
#include "sfb/sfb.h"

namespace poseidon {

std::unique_ptr<Scheme> make_scheme(SchemeKind scheme, FactorKind factors, Device& device, const Communicator& workers,
                                    const Communicator& servers, const Config& config,
                                    std::optional<double> most_factor_bytes) {
  if (scheme == SchemeKind::ps) return make_ps_scheme(workers, servers, config, device, factors);
  if (scheme == SchemeKind::allreduce) return make_allreduce_scheme(workers, device, factors);
  if (factors == FactorKind::sparse) return make_sparse_scheme(workers, device);
  return make_sfb_scheme(workers, device, factors, most_factor_bytes,
                         make_allreduce_scheme(workers, device, FactorKind::none));
}

std::unique_ptr<StoreClient> make_store_client(const Communicator& workers, const Communicator& servers,
                                               const Config& config) {
  return make_ps_store(workers, servers, config);
}

void start_serving(const Communicator& workers, const Config& config) {
  start_server(workers, config);
  start_store_server(workers, config);
}

}  // namespace poseidon
