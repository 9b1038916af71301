"""The parts that turn figures into verdicts, which must be able to say no."""

import unittest
from array import array
from pathlib import Path
from xml.etree import ElementTree

import plot
from agree import Call, agrees
from commands import Failure, run, time_limit
from markdown import BEGIN, END, splice
from rounds import BARE, OURS, Bench, Row, parse
from scale import lines
from scale_rows import Figure
from versus import Outcome, summary

OUTCOME = Outcome(
    "a <case>",
    [8, 1024],
    {OURS: [1.0, 10.0], "MPICH": [8.0, 50.0], "UCC": [9.0, 5.0], BARE: [2.0, 1.25]},
)


class Judging(unittest.TestCase):
    def test_each_size_is_judged_against_its_fastest_peer(self) -> None:
        row = summary([OUTCOME]).splitlines()[-1]
        self.assertEqual(row, "| a <case> | 8.00 | 0.50 | 2.00 | 4.00 |")

    def test_the_plot_has_a_point_for_each_peer_and_size(self) -> None:
        picture = ElementTree.fromstring(plot.draw([OUTCOME]))
        self.assertEqual(len(picture.findall("{*}g/{*}circle")), 4)

    def test_a_wrong_or_missing_row_fails(self) -> None:
        for output in ('{"wrong": 1}', "a warning"):
            self.assertRaises(Failure, parse, output, [8])

    def test_a_peer_that_fails_is_named_and_ours_ends_the_run(self) -> None:
        def broken() -> list[Row]:
            raise Failure("it broke")

        times = iter([9.0, 1.0, 2.0])
        bench = Bench(Path(), rounds=3, sizes=None, hosts=(), root_port=1)
        results = bench.race("case", {OURS: lambda: [{"time_us": next(times)}], "UCC": broken})
        self.assertEqual(results, {OURS: [{"time_us": 2.0}]})
        self.assertEqual(bench.left_out, ["UCC failed in 'case': it broke"])
        self.assertRaises(Failure, bench.race, "case", {OURS: broken})

    def test_a_requirement_is_met_only_if_every_transport_meets_it(self) -> None:
        good, bad = [Figure("KiB", 64, most=64)], [Figure("KiB", 65, most=64)]
        broken = Failure("it broke")
        self.assertEqual(lines("row", [good, good])[0][-1], "met")
        self.assertEqual(lines("row", [good, bad])[0][3:], ["**65.0**", "64 or less", "**missed**"])
        self.assertEqual(lines("row", [broken, bad])[0][-1], "**missed**")
        self.assertEqual(lines("row", [good, broken])[0][-1], "**unknown**")
        self.assertIn("Could not run: it broke", lines("row", [broken, broken])[0])

    def test_a_time_limit_ends_a_command_and_then_lapses(self) -> None:
        with time_limit(0.1):
            self.assertRaises(Failure, run, ["sleep", "60"])
        run(["sleep", "0.2"])

    def test_only_the_text_between_the_markers_is_replaced(self) -> None:
        self.assertEqual(splice(f"a{BEGIN}old{END}b", "new"), f"a{BEGIN}\nnew\n{END}b")
        self.assertRaises(Failure, splice, f"a{END}{BEGIN}", "new")

    def test_only_rounding_in_float_arithmetic_is_forgiven(self) -> None:
        one, next_up, far = (array("f", [x]).tobytes() for x in (1, 1 + 2**-23, 1.0001))
        for collective, dtype, op, other, expected in [
            ("allreduce", "f32", "sum", next_up, True),
            ("allreduce", "f32", "sum", far, False),
            ("allreduce", "f32", "sum", b"", False),
            ("allreduce", "f32", "max", next_up, False),
            ("allreduce", "i32", "sum", next_up, False),
            ("broadcast", "f32", "sum", next_up, False),
        ]:
            call = Call(collective, dtype, op, 0, [[1, 1], [1, 1]])
            self.assertEqual(agrees(call, other, one), expected, call)
