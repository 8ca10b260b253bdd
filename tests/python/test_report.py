"""The report of TE's modules, with the real library. tests/cpp has the calls that overlap."""

import json
import shutil

# Rank 1 of the stand-in prints neither TE's banner nor the warnings.
JOB = """
import json, sys, stand_in, transformer_engine.pytorch as te
stand_in.state.has_multicast, stand_in.state.rank = True, 1
te.initialize_ub([64, 16], 2)
fc1, fc2 = te.LayerNormLinear("fc1", "column", 16, 16), te.Linear("fc2", "row", 16, 16)
def call(module, tokens, times=1):
    for _ in range(times):
        module.forward(stand_in.Tensor((tokens, 16)))
"""
TOO_MANY = (
    "a call was given too many tokens, and the buffers hold 64. Set TE_OVERLAP_MAX_TOKENS to the "
    "most that a micro-batch has"
)


def run(environment, code, **variables):
    result = environment.python(code, LD_PRELOAD=environment.library, **variables)
    assert result.returncode == 0, result.stderr
    return result


def fall_backs(text):
    layers = json.loads(text)["layers"]
    return {it["name"]: {f["reason"]: f["calls"] for f in it["not_overlapped"]} for it in layers}


def test_each_layer_that_falls_back_is_named_with_its_calls_and_reasons(te):
    code = """
call(fc1, 32, 5), call(fc1, 40, 3), call(fc1, 48), call(fc2, 64), call(fc2, 33, 2)
fc2.wgrad_store.delay_wgrad_compute = lambda: True
call(fc2, 64, 7)
call(te.Linear("proj", "row", 32, 16), 32)
call(te.Linear(None, "row", 16, 16), 32, 6)
print(te_overlap.report("json"))
"""
    found = fall_backs(run(te, JOB + code).stdout)
    assert found.pop("fc1") == {TOO_MANY: 4}
    starts = {name: {why[:31]: calls for why, calls in it.items()} for name, it in found.items()}
    assert starts == {
        "fc2": {"a call was given a number of to": 2, "in part: a delayed wgrad would ": 7},
        "proj": {"a layer of width 32 on 2 ranks ": 1},
        "Linear": {"the module's overlap options ar": 6},
    }


def test_only_the_first_rank_sums_up_and_no_forked_child(te):
    code = JOB + "call(fc1, 40, 3), call(fc2, 80)\nif os.fork(): os.wait()"
    assert run(te, code, RANK=0).stderr.splitlines() == [
        "te-overlap: no call was overlapped on rank 0",
        f"te-overlap: 4 not overlapped in fc1, fc2: {TOO_MANY}",
    ]
    for quiet in ({"RANK": 8}, {"TE_OVERLAP_REPORT": "off"}, {"TE_OVERLAP_LOG": "error"}):
        assert run(te, code, **quiet).stderr == ""
    assert fall_backs(run(te, code, TE_OVERLAP_REPORT="json").stderr)["fc2"] == {TOO_MANY: 1}


def test_a_job_that_never_asks_for_overlap_is_told_what_it_lacks(te):
    code = """
import stand_in, transformer_engine.pytorch as te
linear = te.Linear(None, "row", 16, 16)
linear.tp_size = 1
linear.forward(stand_in.Tensor((8, 16)))
"""
    last = te.python(code, "te-overlap", "run", "--").stderr.splitlines()[-1]
    assert last.startswith("te-overlap: no call was overlapped. ") and "--tp-comm-overlap" in last


def test_a_process_without_the_library_has_a_report_and_ends_in_silence(without_te):
    result = without_te.python("print(te_overlap.report()); te_overlap.report('yaml')")
    assert "no call was overlapped. Overlap has not been set up" in result.stdout
    assert result.stderr.endswith("""format must be "text" or "json", not 'yaml'\n""")


def test_any_number_of_odd_names_stays_text_and_bounded(te):
    code = r"""
from _te_overlap._layer.decisions import _ledger
for number in range(20000):
    _ledger.count(f'"\\{number % 1000}\n\udc80' + "x" * 500, f"reason {number}")
print(te_overlap.report("json")), print(te_overlap.report())
"""
    result = run(te, JOB + code)
    as_json, *text = result.stdout.splitlines()
    report = json.loads(as_json)
    assert report["not_overlapped"] == 20000 and len(report["layers"]) <= 257
    assert report["layers"][0]["name"] == '"\\0 ?' + "x" * 95
    assert len(text) < 250 and len(result.stderr.splitlines()) == 5


def test_two_copies_of_the_library_give_one_report_and_one_summary(te, tmp_path):
    code = f"""
from te_overlap import _library, _monitoring
os.environ["TE_OVERLAP_LIBRARY"] = {shutil.copy(te.library, tmp_path)!r}
private = _library.without_te()
del os.environ["TE_OVERLAP_LIBRARY"]
te_overlap.enable()
{JOB}
call(fc1, 40)
_monitoring.Ledger(private).count("up", "it is small")
print(te_overlap.report("json"))
"""
    result = te.python(code)
    assert fall_backs(result.stdout) == {"fc1": {TOO_MANY: 1}, "up": {"it is small": 1}}
    assert result.stderr.count("no call was overlapped") == 1
    assert result.stderr.count(" not overlapped in ") == 2
