"""One NUTS transition: the order in which `trajectory`'s pieces are called, for a group of chains in lock step."""

from functools import partial

from pyrometer.inference.engine import CachedKernel, Layout, Packed
from pyrometer.inference.engine.control import repeated, subroutine, unless
from pyrometer.inference.mcmc.kernel import blank_move
from pyrometer.inference.mcmc.refinement import Refined
from pyrometer.inference.mcmc.trajectory import Draw, begin, drift, finish, glide, kick, merge, merge_within
from pyrometer.inference.target.density import Target

_UNWATCHED = 2  # up to this depth, a look at whether every chain has stopped costs more than it saves


class Transition:
    """Gives each chain's `Draw`, from a tree of at `most` so many points, with `glides` bare steps before each."""

    def __init__(self, target: Target, max_depth: int, refining: bool) -> None:
        self.target, self.max_depth = target, max_depth
        self.begin, self.finish = CachedKernel(begin), CachedKernel(finish)
        self.drift, self.glide, self.kick = CachedKernel(drift), CachedKernel(glide), CachedKernel(kick)
        self.merge, self.merge_within = CachedKernel(merge), CachedKernel(merge_within)
        self.leaf = Refined(self._advance) if refining else self._advance
        move = blank_move(target)
        self.position = Layout.of(move.position)
        self.gives = Layout.of(Draw._make([*move, *[move.acceptance] * 3, move.acceptance > 0]))

    def __call__(self, start: Packed, step_size: Packed, most: Packed, glides: Packed, *given: Packed) -> Packed:
        def doubled(old: Packed, depth: int) -> Packed:
            tree = self.merge(old, self._subtree(depth, old, glides, *given), most)
            if depth + 1 == self.max_depth:
                return tree
            return unless(tree, "stopped", tree, lambda: doubled(tree, depth + 1))

        return self.finish(doubled(self.begin(start, step_size, given[0]), 0), glides)

    def _subtree(self, depth: int, tree: Packed, *given: Packed) -> Packed:
        """The 2^depth points that follow `tree`, cut short once every chain has stopped."""
        return subroutine(depth, partial(self._halves, depth) if depth else self.leaf, tree, *given)

    def _halves(self, depth: int, tree: Packed, *given: Packed) -> Packed:
        left = self._subtree(depth - 1, tree, *given)

        def both() -> Packed:
            return self.merge_within(left, self._subtree(depth - 1, left, *given))

        return unless(left, "stopped", left, both) if depth > _UNWATCHED else both()

    def _advance(self, tree: Packed, glides: Packed, metric: Packed, *conditions: Packed) -> Packed:
        def reached(motion: Packed) -> Packed:
            return self.target.evaluate(motion.head(self.position), *conditions).head(self.target.point)

        [motion] = repeated(glides, lambda now: (self.glide(now, reached(now), metric),), self.drift(tree, metric))
        return self.kick(tree, motion, reached(motion), metric)
