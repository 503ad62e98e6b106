// Who scans what, when the scans are more than the card runs at once or of lengths that the host cannot see.
//
// A Piece is a scan that one thread block could do. The pieces of all heads are laid end to end, and that
// line is cut into equal shares, one for each block. A piece that lies across a cut is begun by the block
// after the cut, as its first work, and ended by the block before, as its last. No piece is longer than a
// share, so the state is handed over in time (McNaughton's wrap-around rule).
//
// deal.cuh writes the schedule, and scan_block.cuh follows it.
#pragma once
#include "kda/token_run.cuh"

namespace cuspear::kda {

struct alignas(16) Piece {
    TokenRun run;
    int sequence;
    int part;  // Which of the blocks across the state's columns.
    int goes_back;
    int segment;  // Its place in the table of segments, or -1 if the run is the whole sequence.
    enum Kind : int {
        kFromStart,   // Begins with the sequence's state.
        kFromZeros,   // A later segment: see segments.cuh.
        kTransition,  // The same, for the transition matrix.
    } kind;

    // In the line. An empty sequence needs an owner too.
    INLINE int turns() const { return max(run.chunks(), 1); }
};

// The block after it takes the piece's turns before `turn`, and the block before it the others.
struct alignas(16) Cut {
    int head, piece, turn;
};

// One of the runs that a long sequence is scanned in, side by side.
struct alignas(16) Segment {
    TokenRun run;
    int sequence;
    int index, count;  // Among those of the sequence.
    int later_chunks;  // Of the segments before it in the table, but for the first of each sequence.
};

struct alignas(16) Totals {
    int pieces;  // Of a head.
    int scanners;
    int segments, later_chunks;
};

// An array of structs, which the host allocates as rows of ints.
template <class Row>
INLINE Row& row_of(const View<int, 2>& table, int index) {
    return reinterpret_cast<Row*>(table.data)[index];
}

struct Schedule {
    View<int, 2> totals, pieces, cuts;
    View<int, 2> segments;       // Optional: without it, sequences stay whole.
    View<float, 3> handed_over;  // [block that begins a piece, scanner, its strip of the state]
    View<int, 2> ready;          // [that block, scanner]

    INLINE Totals& total() const { return row_of<Totals>(totals, 0); }
    INLINE Piece& piece(int index) const { return row_of<Piece>(pieces, index); }
    INLINE Cut& cut(int index) const { return row_of<Cut>(cuts, index); }
    INLINE Segment& segment(int index) const { return row_of<Segment>(segments, index); }
};

// What one block does of one piece.
struct Stint : Piece {
    int head;
    int index;       // Of the piece; negative once the block has done all.
    int begin, end;  // Turns.

    INLINE bool exists() const { return index >= 0; }
    INLINE int chunk_at(int turn) const { return goes_back ? run.chunks() - 1 - turn : turn; }
};

// A block's share of the line, as one warp follows it, in shared memory. Blocks take the shares from the
// last, so that a block waits only for the one before it in the grid, which has started.
struct Route {
    static constexpr int kWindow = 8;

    Piece window[kWindow];  // A copy of some, since short ones would wait for their own loads.
    Cut to;
    int pieces, scanners, first_in_window;

    INLINE Stint start(const Schedule& schedule) {
        const int share = gridDim.x - 1 - blockIdx.x;
        const Cut from = schedule.cut(share);
        if (ptx::lane() == 0) {
            const Totals total = schedule.total();
            to = schedule.cut(share + 1), pieces = total.pieces, scanners = total.scanners;
            first_in_window = -kWindow;
        }
        __syncwarp();
        if (pieces == 0) return {{}, 0, -1};
        Stint stint = at(schedule, from.head, from.piece);
        stint.end = min(stint.end, from.turn);
        return stint.begin < from.turn ? stint : after(schedule, stint);
    }

    INLINE Stint after(const Schedule& schedule, Stint stint) {
        if (is_last(stint.head, stint.index)) return stint.index = -1, stint;
        const bool wraps = stint.index + 1 == pieces;
        Stint next = at(schedule, stint.head + wraps, wraps ? 0 : stint.index + 1);
        if (next.begin == next.turns()) next.index = -1;
        return next;
    }

  private:
    INLINE bool is_last(int head, int index) const { return head == to.head && index == to.piece; }

    INLINE Stint at(const Schedule& schedule, int head, int index) {
        if (u32(index - first_in_window) >= kWindow) {
            const int lane = ptx::fresh_lane(), first = index / kWindow * kWindow;
            __syncwarp();
            if (lane < kWindow && first + lane < pieces) window[lane] = schedule.piece(first + lane);
            if (lane == 0) first_in_window = first;
            __syncwarp();
        }
        const Piece piece = window[u32(index) % kWindow];
        return {piece, head, index, is_last(head, index) ? to.turn : 0, piece.run.chunks()};
    }
};

}  // namespace cuspear::kda
