// Masks: the run of keys that a query attends to. Key tiles outside every row's run are never loaded.
//
// A mask is a struct of launch arguments with `Keys visible(int position)`. Positions and keys count from the
// sequence's first key, and neither end of the run may fall as the position rises. A pattern that is not one
// run belongs in scores.cuh, as a score of -infinity.
#pragma once
#include "common/types.cuh"

namespace cuspear::attention {

struct Keys {
    int begin, end;
};

// Full, causal (after = 0) and sliding window attention. A side with no limit is 2^30.
struct Window {
    int before, after;

    INLINE Keys visible(int position) const { return {position - before, position + after + 1}; }
};

}  // namespace cuspear::attention
