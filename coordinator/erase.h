#ifndef GRADMESH_COORDINATOR_ERASE_H_
#define GRADMESH_COORDINATOR_ERASE_H_

#include <algorithm>

namespace gradmesh {

// As std::erase_if, for containers such as those of Protocol Buffers.
template <typename Container, typename Predicate>
void EraseIf(Container& items, Predicate is_unwanted) {
  items.erase(std::remove_if(items.begin(), items.end(), is_unwanted), items.end());
}

}  // namespace gradmesh

#endif  // GRADMESH_COORDINATOR_ERASE_H_
