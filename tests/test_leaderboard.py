import numpy as np
import pandas as pd
import pytest
from patchsweep.conf import defaults_of
from scipy.stats import binomtest

from patchsweep.defenses.saliuitl.defense import Saliuitl
from patchsweep.defenses.themis import ThemisModel
from patchsweep.metrics import paired
from patchsweep.report.markup import latex, markdown
from patchsweep.schema import qualified_name

STRONG = ["attack=per_image", "attack.steps=12", "attack.size=16", "data.labels=false"]


def outcomes(recovered, lost=0, sources=None, prefix=""):
    count = len(recovered)
    rows = {"clean_prediction": 0, "prediction": 1 - np.array(recovered, int), "clean_defended_prediction": lost}
    return pd.DataFrame(rows | {"source": sources or range(count)}, [f"{prefix}{n}" for n in range(count)])


@pytest.mark.parametrize(("better", "worse"), [(5, 0), (6, 0), (9, 3), (12, 1)])
def test_with_one_image_a_photograph_the_test_is_mcnemars(better, worse):
    first, second = outcomes([1] * better + [0] * worse + [1] * 20), outcomes([0] * better + [1] * worse + [1] * 20)
    assert paired.on_rates(first, second) == pytest.approx(binomtest(better, better + worse).pvalue, abs=0.005)
    assert paired.on_rates(second, first) == 1


def test_lost_predictions_count_against_a_defense():
    assert paired.on_rates(outcomes([1] * 9), outcomes([1] * 9, lost=1)) < 0.05
    assert paired.on_rates(outcomes([1] * 9, lost=1), outcomes([0] * 9)) == 1


def test_crops_of_few_photographs_make_no_winner():
    sources = [0, 1, 2] * 10
    assert paired.on_rates(outcomes([1] * 30, sources=sources), outcomes([0] * 30, sources=sources)) == 0.25


def test_a_winner_beats_every_other_on_images_that_they_share():
    leader, weak = outcomes([1] * 20), outcomes([0] * 20)
    assert paired.beats_all(leader, [weak, weak[:8]], paired.on_rates)
    for rival in (outcomes([0] + [1] * 19), weak[:4], outcomes([0] * 20, prefix="other")):
        assert not paired.beats_all(leader, [weak, rival], paired.on_rates)


def test_equal_defenses_seldom_have_a_winner():
    random = np.random.default_rng(0)

    def has_winner():
        leader, *others = sorted(
            (outcomes(random.random(16) < 0.5) for _ in range(3)), key=lambda r: r.prediction.sum()
        )
        return paired.beats_all(leader, others, paired.on_rates)

    assert np.mean([has_winner() for _ in range(150)]) <= 0.05


def test_nmaps_are_compared_photograph_by_photograph():
    box = [{"left": 0, "top": 0, "right": 9, "bottom": 9, "score": 0.9, "class": 0}]

    def found(hits):
        count = len(hits)
        columns = {"clean_boxes": [box] * count, "clean_defended_boxes": [box] * count, "source": range(count)}
        return pd.DataFrame(columns | {"boxes": [box * hit for hit in hits]})

    assert paired.on_nmaps(found([1] * 8), found([0] * 6 + [1] * 2)) == pytest.approx(2 / 2**6)
    assert paired.on_nmaps(found([0, 1, 1]), found([1, 1, 1])) == 1


def test_users_text_stays_text_in_the_exports():
    text = pd.DataFrame({"a|b $x$": ["9% (1–20), n=3", "–"]}, ["[my_own](x) <b>", r"\input{x} #1 *a* & 5%"])
    bold = pd.DataFrame([[True], [False]], text.index, text.columns)
    for part in (r"a\|b \$x\$", r"\[my_own\](x) \<b\>", r"\\input{x} \#1 \*a\* \&", "**9% (1–20), n=3**"):
        assert part in markdown(text, bold, "")
    for part in (r"a\textbar{}b \$x\$", r"{[}my\_own]", r"\textbackslash input\{x\} \#1", r"\textbf{9\% (1--20), n=3}"):
        assert part in latex(text, bold, "")


@pytest.mark.figures
def test_a_sweep_of_defenses_gives_the_tables_curves_and_costs(cli):
    outcome = cli("-m", "defense=none,themis,fns,patchcleanser", "scenario=single,double", "test.timed=2", *STRONG)
    folder = outcome.folder
    assert outcome.code == 0 and "Table 1" in outcome.out and not (folder / "table2.md").exists()
    board, summary = pd.read_csv(folder / "table1.csv"), pd.read_csv(folder / "summary.csv").query("patch == 'trained'")
    both = board.merge(summary, left_on=["attack", "defense", "metric"], right_on=["scenario", "defense", "metric"])
    assert len(both) == len(board) == 12 and both.value_x.equals(both.value_y) and (both.n_x == both.n_y).all()
    assert (folder / "table1.md").read_text().count("n=") == (folder / "table1.tex").read_text().count("n=") == 6
    assert all((folder / f"{name}.png").is_file() for name in ("tradeoff", "tradeoff-2", "cost", "cost-2"))

    digests = [pd.read_parquet(folder / f"{job}/records.parquet").attacked_digest.dropna() for job in (2, 4, 6, 3)]
    assert digests[0].equals(digests[1]) and digests[0].equals(digests[2]) and not set(digests[0]) & set(digests[3])
    passes = pd.read_csv(folder / "cost.csv").query("measure == 'passes'").groupby("defense")["median"].min()
    assert passes["fns"] == 1 and passes["patchcleanser"] >= 4

    again = cli("defense=fns", "test.timed=0", "test.controls=false", *STRONG)
    assert not any((folder / name).exists() for name in ("table1.md", "cost.csv", "cost.png"))
    assert set(pd.read_csv(again.folder / "summary.csv").patch) == {"trained"}


def test_on_a_detector_a_clear_lead_is_marked_in_both_tables(detect):
    many = ["~data.test_root", "data.test_fraction=0.5", "test.timed=0", "defense.beta=0.5", "defense.theta=0.5"]
    outcome = detect("-m", "defense=themis", "defense.patch_size=1,12", *many)
    for table in ("table1", "table2"):
        board = pd.read_csv(outcome.folder / f"{table}.csv")
        assert set(board[board.winner].defense) == {"themis, defense.patch_size=12"}
        assert (outcome.folder / f"{table}.tex").read_text().count(r"\textbf") == 1
    assert (outcome.folder / "report.html").read_text().count('class="winner"') == 2


def test_joined_runs_share_a_column_only_if_they_share_the_attack(cli, program, tmp_path):
    cli("defense=fns", *STRONG, folder="a")
    cli("defense=themis", "test.images=3", *STRONG, folder="b")
    cli("defense=themis", "seed=1", *STRONG, folder="c")
    folder = program("task=report", f"report.runs=[{tmp_path}/a,{tmp_path}/b,{tmp_path}/c]", "logger=none").folder
    cells = pd.read_csv(folder / "table1.csv")[["attack", "defense"]].drop_duplicates().to_numpy().tolist()
    assert cells == [["seed=0", "fns"], ["seed=0", "themis"], ["seed=1", "themis"]]


def test_other_pixels_get_a_column_and_other_tuning_a_row_of_their_own(cli):
    changes = ["trainer.precision=32-true,bf16-mixed", "tuning.images=1,2", "test.timed=0"]
    board = pd.read_csv(cli("-m", "defense=fns", *changes, *STRONG).folder / "table1.csv")
    assert board.groupby("attack").job.agg(set).to_dict() == {"per_image (job 0)": {0, 1}, "per_image (job 2)": {2, 3}}
    assert set(board.defense) == {"fns, tuning.images=1", "fns, tuning.images=2"}


def test_a_failed_job_without_a_defense_is_the_row_for_none(cli, monkeypatch):
    monkeypatch.setattr("patchsweep.defenses.none.Undefended.export", lambda *_: 1 / 0)
    outcome = cli("-m", "defense=none,fns", "test.images=2")
    assert outcome.code == 1 and "failed" in (outcome.folder / "leaderboard.md").read_text()


def test_a_failed_defense_stays_in_the_table_and_leaves_no_winner(cli, monkeypatch):
    monkeypatch.setattr(paired, "beats_all", lambda *_: True)
    sweep = ["-m", "defense=fns,fns_e,themis", "test.timed=0", *STRONG]
    with monkeypatch.context() as broken:
        broken.setattr(ThemisModel, "predict_at", lambda *_: 1 / 0)
        table = (cli(*sweep).folder / "table1.md").read_text()
    assert "**" not in table and table.splitlines()[-3].split() == ["|", "themis", "|", "failed", "|"]
    assert "**" in (cli(*sweep).folder / "table1.md").read_text()


def test_a_key_of_swept_defenses_is_explained_and_the_bound_is_shown(cli):
    sweep = ["-m", "defense=themis,themis_50", "test.timed=0", *STRONG]
    refusal = cli(*sweep, "defense.beta=0.5").err
    assert "defense=themis or defense=themis_50" in refusal and "++defense.beta" in refusal
    out = cli(*sweep, "++defense.beta=0.5").out
    assert "beta=0.5, for 16 px" in out and "beta=0.5, for 11 px" in out


def test_the_baselines_meet_the_same_adaptive_patches(detect, monkeypatch):
    training = defaults_of(qualified_name(Saliuitl))["training"]
    for key, value in {"steps": 15, "attacks": 2, "samples": 200, "epochs": 6}.items():
        monkeypatch.setitem(training, key, value)
    changes = ["attack.stealth=0,0.5", "seed=0", "defense=fns,themis"]
    folder = detect("experiment=baselines_adaptive_small", *changes).folder
    patches = [(folder / f"{job}/patch-0.png").read_bytes() for job in range(4)]
    assert patches[0] == patches[1] != patches[2] == patches[3]
    assert (folder / "stealth-defenses.png").is_file() and not (folder / "stealth.png").exists()
