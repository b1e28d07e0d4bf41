import shutil

from transformers import AutoTokenizer

from areal_bus.config.load import default_config
from areal_bus.rollout.chat import Chat
from tests.support.models import END, OTHER_END


async def test_a_turn_is_closed_exactly_once(tmp_path, tiny_model):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}a:"
    )
    chat, encode = Chat(model, default_config([]).data), AutoTokenizer.from_pretrained(model).encode
    assert chat.stop_ids == {END, OTHER_END}
    assert (await chat.next_turn("no", "user", after_a_stop=True)).ids == encode("u:no<end>a:")
    assert (await chat.next_turn("no", "tool", after_a_stop=False)).ids == encode("<end>t:no<end>a:")
