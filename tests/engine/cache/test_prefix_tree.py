"""The radix tree against plain lists of cells."""

from itertools import count, takewhile

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from callboard.engine.cache.prefix_tree import PrefixTree, common_length

HOLDERS, RUNNING = 5, 2
holders = st.integers(0, HOLDERS - 1)
salts = st.sampled_from(["", "salt", 7])
texts = st.lists(st.integers(0, 1), min_size=1, max_size=6)


def agreement(first, second):
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))


@given(st.lists(st.integers(0, 1)), st.lists(st.integers(0, 1)), st.lists(st.integers(0, 1)))
def test_common_length(start, first, second):
    first, second = start + first, start + second
    assert common_length(first, second) == agreement(first, second)


class Cells(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.tree = PrefixTree(RUNNING)
        self.held, self.salts, self.serials = {}, {}, count()

    def tokens(self, holder):
        return [token for _, token in self.held[holder]]

    def cells(self, below=HOLDERS):
        return {cell for holder, cells in self.held.items() if holder < below for cell in cells}

    @rule(holder=holders, salt=salts, tokens=texts)
    def extend(self, holder, salt, tokens):
        self.tree.extend(holder, self.salts.setdefault(holder, salt), tokens)
        self.held.setdefault(holder, []).extend((next(self.serials), token) for token in tokens)

    @precondition(lambda self: 0 < len(self.held) < HOLDERS)
    @rule(data=st.data())
    def share(self, data):
        source = data.draw(st.sampled_from(sorted(self.held)))
        target = data.draw(st.sampled_from(sorted(set(range(HOLDERS)) - set(self.held))))
        length = data.draw(st.integers(1, len(self.held[source])))
        self.tree.share(source, target, length)
        self.held[target], self.salts[target] = self.held[source][:length], self.salts[source]

    @precondition(lambda self: self.held)
    @rule(data=st.data())
    def truncate(self, data):
        holder = data.draw(st.sampled_from(sorted(self.held)))
        length = data.draw(st.integers(0, len(self.held[holder])))
        self.tree.truncate(holder, length)
        del self.held[holder][length:]
        if not length:
            del self.held[holder], self.salts[holder]

    @rule(like=holders, salt=salts, ending=texts, short_by=st.integers(0, 6), only_ends=st.booleans())
    def match(self, like, salt, ending, short_by, only_ends):
        def usable(holder, length):
            return not only_ends or len(self.held[holder]) == length

        tokens = (self.tokens(like) if like in self.held else []) + ending
        limit = max(0, len(tokens) - short_by)
        common = {
            holder: agreement(self.tokens(holder), tokens[:limit])
            for holder in self.held
            if self.salts[holder] == salt
        }
        match = self.tree.match(salt, tokens, limit, usable)
        assert match.seen == max(common.values(), default=0)
        assert match.length == max((n for holder, n in common.items() if usable(holder, n)), default=0)
        if match.length:
            assert common[match.holder] >= match.length
            assert match.active == len(
                self.cells(RUNNING).intersection(self.held[match.holder][: match.length])
            )

    @invariant()
    def counts_shared_cells_once(self):
        assert (self.tree.cells, self.tree.active) == (len(self.cells()), len(self.cells(RUNNING)))
        assert {holder: self.tree.tokens(holder) for holder in self.tree.leaves} == {
            holder: self.tokens(holder) for holder in self.held
        }

    @invariant()
    def last_node_is_all_that_a_holder_has_alone(self):
        for holder, leaf in self.tree.leaves.items():
            others = {cell for other, cells in self.held.items() if other != holder for cell in cells}
            alone = len(set(self.held[holder]) - others)
            assert alone == (len(leaf.tokens) if leaf.holders == {holder} else 0)


TestCells = Cells.TestCase
TestCells.settings = settings(max_examples=60, stateful_step_count=30)
