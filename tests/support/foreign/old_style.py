"""Someone else's verifiers 0.3 environment."""

import os

import verifiers as vf
from datasets import Dataset
from openai import AsyncOpenAI


class Again(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **_):
        return [vf.UserMessage(content="Again.")]


def load_environment(kind="single", judge_url=""):
    def said_it(completion, answer, **_):
        if kind == "raising":
            raise ZeroDivisionError("the reward broke")
        return float(completion[-1]["content"] == answer)

    def double(number: int) -> int:
        """Doubles."""
        return 2 * number

    def doubled(completion, answer, **_):
        return float(completion[-1]["content"] == str(2 * int(answer)))

    def together(completions, **_) -> list[float]:
        return [0.0] * len(completions)

    rows = Dataset.from_list([{"question": f"Say {n}", "answer": str(n)} for n in range(20)])
    parts = {"dataset": rows, "rubric": vf.Rubric(funcs=[said_it]), "system_prompt": "Obey."}
    if kind == "judge":
        client = AsyncOpenAI(base_url=os.environ["JUDGE_URL"], api_key="none")

        async def judged(judge, prompt, completion, answer, state, **_):
            return float(bool(await judge(prompt, completion, answer, state)))

        parts["rubric"] = vf.JudgeRubric(judge_client=client, judge_model="judge")
        parts["rubric"].add_reward_func(judged)
    if kind == "tools":
        return vf.ToolEnv(tools=[double], **parts | {"rubric": vf.Rubric(funcs=[doubled])})
    if kind == "boxed":
        parts["rubric"] = vf.Rubric(funcs=[together])
    turns = {"multi": 2, "long": 20}.get(kind)
    return Again(max_turns=turns, **parts) if turns else vf.SingleTurnEnv(**parts)
