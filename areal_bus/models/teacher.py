"""Finding a run's teacher, and checking that it can score the student's tokens. No weights are loaded."""

import json
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tokenizers import Tokenizer

from areal_bus.config.load import read_config
from areal_bus.config.schema import Config
from areal_bus.errors import UserError, describe
from areal_bus.models import source
from areal_bus.models.refusals import require_usable
from areal_bus.models.starting_adapter import starting_adapter
from areal_bus.store.folder import RunFolder


@dataclass(frozen=True)
class Teacher:
    folder: Path
    commit: str | None  # of a hub model
    notes: tuple[str, ...]

    @cached_property
    def fingerprint(self) -> str:
        """It reads all of the weights."""
        return source.exact_fingerprint(self.folder)


def find_teacher(config: Config, student: Path) -> Teacher | None:
    """None for a run that has none. A run that is resumed must have the teacher that it had."""
    if not (name := config.teacher.model):
        return None
    run = RunFolder(config.output)
    earlier = run.info() if run.holds_a_run() else None
    commit = earlier.teacher_commit if earlier and _names_the_same(run, config) else None
    try:
        folder, commit = source.find_with_commit(name, config.teacher.revision, commit)
        named = (starting_adapter(folder) or folder).resolve()
        if any(named.is_relative_to(own.resolve()) for own in (run.final, run.path / "weights")):
            raise UserError(f"model {name}: this run would replace or delete it. Use a copy, kept elsewhere.")
        require_usable(folder, name, for_training=False)
        _require_the_same_tokens(name, folder, student)
        _require_enough_context(config, folder, student)
    except UserError as error:
        message = str(error).replace("model_revision", "teacher.revision")
        raise UserError(f"teacher.{message}" if message.startswith("model ") else message) from None
    teacher = Teacher(folder, commit, _notes(config, folder, student))
    if earlier and earlier.teacher_fingerprint and earlier.teacher_fingerprint != teacher.fingerprint:
        raise UserError(
            f"{run.path} holds a run with a different teacher: the files of {name} are not those that it "
            "has learned from. Go back to what it had, or set output to a new folder."
        )
    return teacher


def embedding_rows(folder: Path) -> int | None:
    """The ids that a model can read and write. Padding may make them more than its tokenizer's."""
    return source.text_config(folder).get("vocab_size")


def longest_path(config: Config, limit: int | None) -> int:
    """The most tokens of a training prompt with its answer. Evaluations are not scored."""
    wanted = config.rollout.max_prompt_tokens + config.rollout.max_new_tokens
    return min(wanted, limit or wanted)


def teachers_limit(config: Config, teacher: Path) -> int | None:
    chosen = config.teacher.vllm.get("max_model_len")
    return chosen if isinstance(chosen, int) and chosen > 0 else source.context_limit(teacher)


def _names_the_same(run: RunFolder, config: Config) -> bool:
    former, teacher = (read_config(run.config) if run.config.exists() else config).teacher, config.teacher
    return (former.model, former.revision) == (teacher.model, teacher.revision)


def _require_the_same_tokens(name: str, teacher: Path, student: Path) -> None:
    """The teacher reads the student's ids as they are, so its chat template and merges do not matter."""
    ours, theirs = _tokens_by_id(student), _tokens_by_id(teacher)
    used = sorted(ours)[: embedding_rows(student)]
    if differing := [id_ for id_ in used if theirs.get(id_) != ours[id_]]:
        first = differing[0]
        found = repr(theirs[first]) if first in theirs else "no token"
        raise UserError(
            f"model {name}: it has another tokenizer than the student. {len(differing)} of {len(used)} ids "
            f"differ: id {first} is {ours[first]!r} to the student, and {found} to the teacher. "
            "Choose a teacher of the student's own family."
        )
    if (rows := embedding_rows(teacher)) and used[-1] >= rows:
        raise UserError(
            f"model {name}: it scores only ids below {rows}, and the student's tokenizer has ids up to "
            f"{used[-1]}. Choose a teacher of the student's own family."
        )


def _tokens_by_id(folder: Path) -> dict[int, str]:
    try:
        if (folder / "tokenizer.json").exists():
            vocabulary = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
        else:
            vocabulary = _ask_transformers(folder)
    except Exception as error:  # tokenizers raises nothing narrower
        raise UserError(f"{folder}: its tokenizer cannot be read: {describe(error)}") from None
    return {id_: token for token, id_ in vocabulary.items()}


def _ask_transformers(folder: Path) -> dict[str, int]:
    """In a child process, so that the controller does not import torch."""
    script = (
        "import json, sys; from transformers import AutoTokenizer; "
        "print(json.dumps(AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=False).get_vocab()))"
    )
    child = subprocess.run([sys.executable, "-P", "-c", script, folder], capture_output=True, text=True)
    if child.returncode:
        raise UserError(child.stderr.strip().rpartition("\n")[2])
    return dict(json.loads(child.stdout.splitlines()[-1]))


def _require_enough_context(config: Config, teacher: Path, student: Path) -> None:
    needed, limit = longest_path(config, source.context_limit(student)), teachers_limit(config, teacher)
    if limit and limit < needed:
        raise UserError(
            f"model {config.teacher.model}: it holds {limit} tokens, and a prompt with its answer may have "
            f"{needed}. Lower rollout.max_prompt_tokens or rollout.max_new_tokens."
        )


def _notes(config: Config, teacher: Path, student: Path) -> tuple[str, ...]:
    notes = []
    if not config.algorithm.resolved.reward_weight:
        notes.append(
            "algorithm.reward_weight is 0, so the model learns only from the teacher. Where a task has a "
            "reward, that is only reported."
        )
    if (rows := embedding_rows(teacher)) and (embedding_rows(student) or 0) > rows:
        notes.append(
            f"the student's embedding is padded beyond the teacher's {rows} ids. An answer with such an id "
            "cannot be scored, and counts as a grading error."
        )
    return tuple(notes)
