"""The cases, by name: the function of record.py that runs each, and its arguments.

`$NAME` in a setting is the path of one of the tiny inputs.
"""

from zlib import crc32

CASES = {}

SHORT = ("method={rounds=3, levels=3, clusters=2, patience=9}", "train.steps=2", "eval.test_rows=8")
PRIVATE = ("privacy={epsilon=2, sample_rate=0.2}",)  # one setting, as each is slow to calibrate
INSTRUCTION, TEXT, IMAGE = "instruction", "text-classification", "image-classification"
PROMPTS, SYNTHESIS = "vision-language", "text-generation"
TINY = {
    INSTRUCTION: (),
    TEXT: ("data.path=$texts", "task.model=$encoder"),
    IMAGE: ("data.path=$images", "task.model=cnn", "task.image_size=8"),
    PROMPTS: (
        *("data.path=$images", "task.model=$towers"),
        "prompt={words='a', length=4, local_length=[3, 6]}",
    ),
    SYNTHESIS: (
        *("data.path=$texts", "task.max_tokens=80", "simulation.strong_share=0.5"),
        "synthesis={pool=30, keep_share=0.4, neighbours=2, embedder='$encoder'}",
        "synthesis={top_k=300, top_p=1, temperature=5}",  # so that a random model ends its texts
    ),
}
LABELS = "task.labels=cat,dog,owl"


def file_of(name):
    """Where a case is recorded. A case that is changed gets another file."""
    return f"{name}.{crc32(repr(CASES[name]).encode()):08x}.json"


def settings(kind, method, *more):
    usual = ("partition={kind='iid', sites=3}", "lora.merge=frozen-a", f"task.kind={kind}")
    return (*usual, *TINY[kind], *SHORT, f"method.name={method}", *more)


def add(name, kind, method, *more, private=True, how="simulated"):
    """`private` is None where it adds nothing, and False where it must be refused."""
    CASES[name] = (how, "$tiny", settings(kind, method, *more))
    if private is not None:
        how = how if private else "refused"
        CASES[f"{name}.private"] = (how, "$tiny", settings(kind, method, *more, *PRIVATE))


def add_recipe(name, *stand_ins):
    CASES[f"recipe.{name.replace('/', '.').lstrip('$')}"] = ("simulated", name, stand_ins)


METHODS = {
    IMAGE: "fedavg fedprox ldes early-stop local central femam fedavg-tune scaffold fedsam ditto "
    "per-fedavg fedper fesem fedcam pfedmoe fedadam fedyogi fedmedian fedtrimmedavg krum",
    INSTRUCTION: "fedavg ldes femam ditto",
    TEXT: "fedavg fedper",
    PROMPTS: "sdfed coop promptfl zero-shot fedavg",
    SYNTHESIS: "dp-vote",
}
NEVER_PRIVATE = {"central", "fedsam", "per-fedavg", "pfedmoe", PROMPTS}
for kind, methods in METHODS.items():
    for method in methods.split():
        add(f"method.{method}.{kind}", kind, method, private=not {method, kind} & NEVER_PRIVATE)

MERGE_RULES = ("average", "svd", "frozen-a", "fedsvd", "shared-a")
for rule in MERGE_RULES:
    add(f"merge.{rule}", INSTRUCTION, "fedprox", f"lora.merge={rule}", "partition.sites=2")

PAUSING = ("method={patience=1, min_delta=0.05, rounds=5}", "train.learning_rate=0.002")
for name, (kind, method, *more) in {
    "ranks": (INSTRUCTION, "fedavg", "lora={merge='svd', site_ranks={site-0=2}}"),
    "pausing": (INSTRUCTION, "ldes", "lora.merge=fedsvd", *PAUSING),
    "pausing-own-best": (IMAGE, "ldes", "method.best=local", *PAUSING),
    "stopping": (IMAGE, "early-stop", *PAUSING),
    "loss-weights": (IMAGE, "fedavg", "method.weights=loss"),
    "sampled-sites": (IMAGE, "scaffold", "federation.participation=0.6"),
    "found-clusters": (IMAGE, "fesem", "partition={kind='dirichlet', alpha=1.0, sites=4}"),
    "rouge": (INSTRUCTION, "fedavg", "eval={metrics=['rouge1'], max_new_tokens=4}"),
    "vision-model": (IMAGE, "fedavg", "task.model=$vit"),
    "sampled-texts": (
        SYNTHESIS,
        "dp-vote",
        "synthesis={selection='sample', strong_sites_vote=true}",
    ),
}.items():
    add(f"option.{name}", kind, method, *more, private=None)
add("option.subgroups", INSTRUCTION, "fedavg", "eval={subgroup='lang', test_rows=30}")
add("option.public-test", IMAGE, "fedavg", "simulation.public_splits=validation,test")

add("example.own-method", IMAGE, "$released/own_method.py:SparseMomentum")
add(
    "example.own-task",
    *(INSTRUCTION, "fedavg", "data.path=$points"),
    "task={kind='$released/own_task.py:Points', model='none'}",
)

add("sites.instruction", INSTRUCTION, "ldes", "lora.merge=fedsvd", how="at_real_sites")
add("sites.femam", TEXT, "femam", LABELS, how="at_real_sites")

FEW = ("method.rounds=2", "train={steps=1, batch_size=4}", "eval={max_rows=4, test_rows=6}")
DIGITS = ("data={path='builtin:digits', test_path=''}", "task.image_size=8")
TEXTS = (*TINY[SYNTHESIS], "task.model=$model", "partition.sites=4", *FEW)
add_recipe("multilingual", "task.model=$model", *FEW)
add_recipe("pause-resume", "task.model=$model", *FEW, "method.rounds=3")
add_recipe("private-lora", "task.model=$gpt2", "data.path=$rows", *FEW)
add_recipe("femam", "task.image_size=8", "partition.sites=6", *FEW, "method.rounds=7")
add_recipe("sdfed", "task.model=$towers", "prompt={words='a', length=4}", *FEW)
add_recipe("synthetic-text", *TEXTS)
add_recipe(
    "paper/multilingual",
    *("task.model=$model", "data.path=$rows", "partition.sites=3", *FEW),
    "eval={max_new_tokens=4, bertscore_model='$encoder', bertscore_layer=1}",
)
add_recipe(
    "paper/synthetic-text",
    *(*TEXTS, "task.label_columns=label", "simulation.declared_size=20", "data.test_share=0.2"),
    "eval={classifier='$encoder', tagger='$tagger'}",
)
add_recipe(
    "paper/femam",
    *("data={path='$images', test_path='$test_images'}", "task={model='cnn', image_size=8}"),
    *("partition={sites=4, tree=[2], labels_per_node=[1]}", *FEW, "method={rounds=5, clusters=2}"),
)
add_recipe(
    "paper/sdfed",
    *("task.model=$towers", "data={path='$images', test_path='$test_images'}", *FEW),
    *("partition.sites=3", "prompt={length=8, local_length=[4, 8]}"),
)
add_recipe(
    "$fairness",
    *("data={path='$images', test_path='$test_images'}", "task.image_size=8", *FEW),
    *("partition={kind='iid', sites=5}", "federation.participation=0.4"),
)

STUDIED = settings(IMAGE, "fedavg", "eval.test_rows=30", "data.test_share=0.4")
CASES["study"] = ("study", ["fedavg", "local", "ditto"], 3, STUDIED)
CASES["study.private"] = ("study", ["fedavg", "local"], 2, (*STUDIED, *PRIVATE))
CASES["study.loss"] = ("study", ["fedavg", "local"], 2, settings(INSTRUCTION, "fedavg"))
