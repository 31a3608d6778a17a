"""Results and stopped jobs on models whose prompts, labels or adapted layers have since changed.

Each result has learnt one answer, together with whatever the released code put around it.
"""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import fedloom_api
from tests.released.support import assert_holds, assert_same_metrics, cases, fedloom

SAME_LABELS = ["towers", "convolutions"]
OTHER_LABELS = ["may-think", "must-think", "two-endings", "dated"]


def resume(name):
    fedloom("simulate", f"{name}.toml", "--out", name, "--resume")
    return fedloom_api.load_result(name)


@pytest.mark.parametrize("name", cases(SAME_LABELS + OTHER_LABELS, ["towers", "may-think"]))
def test_a_result_gives_the_answer_that_it_learnt(released, name):
    then = released("families")[name]["predictions"]
    now = fedloom_api.load_predictor(f"{name}-result").predict_file("questions.jsonl", None, 10)
    answers = [row["prediction"].rpartition("</think>")[2].strip() for row in then]
    assert [row["prediction"] for row in now] == answers


@pytest.mark.thorough
@pytest.mark.parametrize("name", SAME_LABELS + OTHER_LABELS)
def test_a_merged_result_gives_that_answer_and_stops(released, name):
    released("families")
    fedloom("export", f"{name}-result", "--merged", "--out", "merged")

    tokenizer = AutoTokenizer.from_pretrained("merged")
    turns = [{"role": "user", "content": "de?\n\n0"}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    [tokens] = AutoModelForCausalLM.from_pretrained("merged").generate(**prompt, max_new_tokens=20)
    response = tokenizer.decode(tokens[prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    assert response.rpartition("</think>")[2].strip() == "Y"


@pytest.mark.parametrize("name", cases(SAME_LABELS, in_ci=["towers"]))
def test_the_resumed_job_equals_its_unbroken_twin(released, name):
    twin = released("families")[name]
    assert_same_metrics(resume(name).metrics, twin["metrics"])


@pytest.mark.parametrize("name", cases(OTHER_LABELS, in_ci=["must-think"]))
def test_the_resumed_job_keeps_its_saved_round_and_finishes(released, name):
    twin = released("families")[name]
    result = resume(name)

    def first_round(metrics):
        return [record for record in metrics if (record["stage"], record["round"]) == ("train", 1)]

    assert (result.summary["status"], result.summary["rounds"]) == ("completed", 2)
    assert len(first_round(result.metrics)) == 2
    assert_holds(first_round(result.metrics), first_round(twin["metrics"]), tolerance=0)
