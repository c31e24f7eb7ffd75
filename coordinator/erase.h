#ifndef GRADMESH_COORDINATOR_ERASE_H_
#define GRADMESH_COORDINATOR_ERASE_H_

#include <algorithm>

namespace gradmesh {

// Does what std::erase_if does, for containers that it does not support, such as repeated fields.
template <typename Container, typename Predicate>
void EraseIf(Container& items, Predicate is_unwanted) {
  items.erase(std::remove_if(items.begin(), items.end(), is_unwanted), items.end());
}

}  // namespace gradmesh

#endif  // GRADMESH_COORDINATOR_ERASE_H_
