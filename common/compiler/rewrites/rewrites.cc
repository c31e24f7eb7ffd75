#include "common/compiler/rewrites/rewrites.h"

namespace gradmesh {

v1::Program Rewritten(v1::Program program, RewriteTarget target) {
  const auto apply = [&](void (*rewrite)(GraphEditor&)) {
    GraphEditor editor(program, target);
    rewrite(editor);
  };
  apply(Simplify);
  apply(PadShiftedLabels);
  apply(FuseLayers);
  PackSequences(program, target);
  apply(FuseOutputLayers);
  if (target.on_cpu) apply(FuseRows);
  return program;
}

}  // namespace gradmesh
