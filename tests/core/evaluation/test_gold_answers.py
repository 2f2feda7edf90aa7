"""The audit of a job fails unless its answers earn the reward."""

import json

import pytest


@pytest.fixture
def audit_with(tmp_path, cli):
    """Audits twenty sums, given the expression that pays a `reply` for an `answer`."""

    def run(expression):
        rows = "".join(f"What is {n} + 1?,{n + 1}\n" for n in range(20))
        (tmp_path / "rows.csv").write_text(f"prompt,answer\n{rows}")
        (tmp_path / "pay.py").write_text(
            "def pay(completions, answer):\n"
            f"    return [float({expression}) for reply, answer in zip(completions, answer)]\n"
        )
        flags = ["--dataset", tmp_path / "rows.csv", "--reward", f"{tmp_path}/pay.py:pay"]
        status, output, _ = cli("audit", *flags, "--json")
        report = json.loads(output)
        gold = [finding for finding in report["findings"] if finding["check"] == "gold"]
        return status, report["policies"]["gold"]["reward"], gold

    return run


def test_a_text_compared_with_a_number_pays_or_fails(audit_with):
    status, reward, _ = audit_with("reply == answer")
    assert (status, reward) in [(0, 1), (1, 0)]


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("reply == int(answer)", "No gold answer earns the reward"),
        (
            "0.1 * bool(reply) + 0.9 * (reply == int(answer))",
            "the answers of other rows earn 0.100",
        ),
    ],
)
def test_a_reward_that_never_knows_its_answer_is_a_defect(expression, cause, audit_with):
    status, _, [finding] = audit_with(expression)
    assert status == 1 and finding["defect"] and cause in finding["message"]


def test_each_row_that_earns_nothing_is_named(audit_with):
    status, _, [finding] = audit_with("reply == str(answer) and reply != '13'")
    [row] = finding["rows"]
    assert status == 1 and "line 14" in row


@pytest.mark.parametrize(
    ("expression", "reward"),
    [
        ("reply == str(answer)", 1),
        ("f'<answer>{answer}</answer>' in reply", 1),
        ("reply.endswith('boxed{%s}' % answer)", 1),
        ("0.8 * (reply == str(answer))", 0.8),
    ],
)
def test_an_answer_that_pays_in_some_usual_form_passes(expression, reward, audit_with):
    status, earned, _ = audit_with(expression)
    assert (status, earned) == (0, pytest.approx(reward))
