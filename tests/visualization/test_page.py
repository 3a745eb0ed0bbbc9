"""The attention page, in headless Chromium with no network access."""

import re
import shutil

import numpy as np
import pytest
from support import run_cli_ok

import fairseq_plugin
from fairseq_plugin.visualization.attention_files import write_attention
from fairseq_plugin.visualization.attention_maps import HeadSelection
from fairseq_plugin.visualization.line_attention import LineAttention
from fairseq_plugin.visualization.tokens import DisplayToken

CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM_PATH is None, reason="needs chromium on PATH")
LAPTOP_CONTEXT = {"viewport": {"width": 1366, "height": 768}}
PHONE_CONTEXT = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True}


def build_random_line(length, layer_count, head_count):
    """Returns a line of tokens w0, w1, ..., whose weights span several orders of magnitude."""
    tokens = [DisplayToken(f"w{index}") for index in range(length)]
    line = LineAttention(" ".join(token.label for token in tokens), {})
    exp_scores = np.exp(np.random.default_rng(length).normal(0, 2, (layer_count, head_count, length, length)))
    for kind, masked_scores in ("encoder", exp_scores), ("decoder", np.tril(exp_scores)):
        line.add_map(kind, (masked_scores / masked_scores.sum(3, keepdims=True)).astype(np.float32), tokens, tokens)
    return line


MEDIUM_LINE = build_random_line(30, 12, 12)
SHORT_LINE = build_random_line(9, 12, 12)
LONG_LINE = build_random_line(130, 2, 12)
WEIGHTS = MEDIUM_LINE["encoder"].weights


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM_PATH)


@pytest.fixture
def page(browser, request):
    with browser.new_context(offline=True, **getattr(request, "param", LAPTOP_CONTEXT)) as context:
        page = context.new_page()
        page_errors = []
        page.set_default_timeout(10_000)
        request_urls = []
        page.on("pageerror", lambda error: page_errors.append(error))
        page.on("request", lambda request: request_urls.append(request.url))
        yield page
    assert page_errors == []
    assert [url for url in request_urls if not url.startswith("file:")] == []


@pytest.fixture
def open_page(page, tmp_path):
    def open_page(*lines, fragment="", **selection):
        write_attention(lines, tmp_path / "a.html", HeadSelection(**selection))
        page.goto((tmp_path / "a.html").as_uri() + fragment)

    return open_page


def locate_token(page, index, list_id="queries"):
    return page.locator(f"#{list_id} .token").nth(index)


def locate_head(page, layer, head):
    return page.get_by_title(f"layer {layer}, head {head}", exact=True)


def move_mouse(page, target, x_fraction=0.5, y_fraction=0.5):
    """Moves in several steps, so that the elements along the path receive pointer events."""
    box = target.bounding_box()
    page.mouse.move(box["x"] + x_fraction * box["width"], box["y"] + y_fraction * box["height"], steps=6)


def move_and_click(page, target, *fractions):
    move_mouse(page, target, *fractions)
    page.mouse.down()
    page.mouse.up()


def press_keys(page, keys):
    for key in keys.split():
        page.keyboard.press(key)


def assert_weights_shown(page, weights):
    titles = page.locator("#keys .token").evaluate_all("tokens => tokens.map(token => token.title)")
    assert [0 if "Masked" in title else float(title) for title in titles] == pytest.approx(weights, abs=1e-4)


def get_menu_values(page):
    return [page.locator(f"#{name}").input_value() for name in ("line", "kind", "layer", "head")]


def parse_percent(text):
    """Returns the percentage at the end of `text` as a fraction."""
    return float(re.search(r"([\d.]+)%?$", text)[1]) / 100


def approx_weights(weights):
    """Compares to two significant digits, or to 0.001%."""
    return pytest.approx(weights, rel=0.051, abs=1e-5)


def test_query_follows_hover_until_pinned(page, open_page):
    open_page(MEDIUM_LINE)
    move_mouse(page, locate_token(page, 4))
    assert_weights_shown(page, WEIGHTS[0, 0, 4])
    move_and_click(page, locate_token(page, 0))
    for hover_target in locate_token(page, 25), page.locator("#map"):
        move_mouse(page, hover_target)
    move_and_click(page, locate_head(page, 7, 9))
    assert_weights_shown(page, WEIGHTS[6, 8, 0])
    assert page.text_content("#query-title") == "w0 attends to" and page.text_content("#head-name") == "layer 7, head 9"
    press_keys(page, "Escape")
    move_mouse(page, locate_token(page, 12))
    assert_weights_shown(page, WEIGHTS[6, 8, 12])


def test_pinned_query_is_unchanged_by_scrolling(page, open_page):
    open_page(LONG_LINE, fragment="#word=1")
    move_and_click(page, locate_token(page, 2))
    page.mouse.wheel(0, 150)
    page.wait_for_function("() => document.getElementById('queries').scrollTop > 100")
    move_mouse(page, page.locator("#queries"))
    assert_weights_shown(page, LONG_LINE["encoder"].weights[0, 0, 2])


def test_keyboard_navigation_uses_one_tab_stop_per_group(page, open_page):
    open_page(MEDIUM_LINE)
    page.focus("#head")
    press_keys(page, "Tab Home ArrowRight ArrowRight ArrowRight ArrowLeft")
    assert_weights_shown(page, WEIGHTS[0, 0, 2])
    press_keys(page, "ArrowDown")
    upper_box = locate_token(page, 2).bounding_box()
    lower_box = page.locator(":focus").bounding_box()
    assert (
        1 < (lower_box["y"] - upper_box["y"]) / upper_box["height"] < 2
        and abs(lower_box["x"] - upper_box["x"]) < upper_box["width"]
    )
    press_keys(page, "Home ArrowRight ArrowRight Tab Tab")
    assert page.get_attribute(":focus", "title") == "layer 1, head 1"
    press_keys(page, "ArrowDown ArrowDown ArrowRight ArrowUp ArrowUp ArrowUp ArrowDown")
    assert_weights_shown(page, WEIGHTS[1, 1, 2])
    press_keys(page, "Shift+Tab End")
    assert page.text_content("#heads-title") == "Heads that link w2 to w29"


def test_view_persists_across_back_and_reload(page, open_page, tmp_path):
    open_page(MEDIUM_LINE, SHORT_LINE)
    for name, value in ("line", "1"), ("kind", "decoder"), ("layer", "5"), ("head", "mean"):
        page.select_option(f"#{name}", value)
    locate_token(page, 6).click()
    (tmp_path / "elsewhere.html").write_text("elsewhere")
    page.goto((tmp_path / "elsewhere.html").as_uri())
    for navigate_back in page.go_back, page.reload:
        navigate_back()
        assert get_menu_values(page) == ["1", "decoder", "5", "mean"]
        assert_weights_shown(page, SHORT_LINE["decoder"].weights[4, :, 6].mean(0))


def test_back_and_forward_step_through_views_and_merge_arrow_keys(page, open_page):
    open_page(MEDIUM_LINE)
    initial_title = page.text_content("#query-title")
    locate_token(page, 3).click()
    locate_token(page, 3).click()  # changes nothing, so it adds no entry
    locate_head(page, 2, 5).click()
    press_keys(page, "ArrowRight ArrowRight")
    page.go_back()
    assert_weights_shown(page, WEIGHTS[1, 4, 3])
    page.go_back()
    assert_weights_shown(page, WEIGHTS[0, 0, 3])
    page.go_back()
    assert page.text_content("#query-title") == initial_title and page.is_hidden("#unpin")
    for _ in range(3):
        page.go_forward()
    assert_weights_shown(page, WEIGHTS[1, 6, 3])


def test_selecting_another_query_deselects_the_key(page, open_page):
    open_page(MEDIUM_LINE, fragment="#word=10&to=3")
    locate_token(page, 9).click()
    assert page.text_content("#heads-title") == "Heads that link w9 to w2"
    locate_token(page, 20).click()
    assert page.locator("#top-keys bdi").first.text_content() == f"w{WEIGHTS[0, 0, 20].argmax()}"
    locate_token(page, 2, "keys").click()
    locate_token(page, 20).press("ArrowRight")
    assert page.text_content("#heads-title") == "All heads"
    open_page(MEDIUM_LINE, fragment="#to=3")
    assert page.text_content("#heads-title") == "All heads"


def test_changing_kind_retains_layer_head_and_pinned_token(page, open_page):
    source, target, decoder_input = (
        list(map(DisplayToken, text.split())) for text in ("a b </s>", "x y x </s>", "</s> x y x")
    )
    line = LineAttention("a b", {}, "x y x")
    axes = {"encoder": (source, source), "decoder": (decoder_input, decoder_input), "cross": (target, source)}
    for kind, (queries, keys) in axes.items():
        line.add_map(kind, np.full((3, 4, len(queries), len(keys)), 1 / len(keys)), queries, keys)
    open_page(line, fragment="#kind=cross&layer=2&head=3&word=3&to=2")
    for kind, selection in ("decoder", "&word=4"), ("cross", "&word=3&to=2"), ("encoder", ""), ("decoder", "&word=4"):
        page.select_option("#kind", kind)
        assert page.evaluate("() => location.hash") == f"#line=1&kind={kind}&layer=2&head=3{selection}"


@pytest.mark.parametrize(
    ("selector", "fragment", "expected_group"),
    [("#top-heads button", "&to=3", "#heads"), ("#unlink", "&to=3", "#heads"), ("#unpin", "", "#queries")],
)
def test_escape_moves_focus_from_a_removed_button_to_its_panel(page, open_page, selector, fragment, expected_group):
    open_page(MEDIUM_LINE, fragment=f"#word=10{fragment}")
    page.locator(selector).first.press("Escape")
    assert page.locator(f"{expected_group} :focus").get_attribute("aria-pressed") == "true"


@pytest.mark.parametrize("page", [PHONE_CONTEXT], indirect=True)
@pytest.mark.parametrize("fragment", ["#word=1&head=mean", "#word=1&head=mean&to=2"])
def test_mobile_layout_truncates_no_long_word(page, open_page, fragment):
    tokens = list(map(DisplayToken, ["internationale", "environnement", "organisation"]))
    line = LineAttention("", {})
    line.add_map("encoder", np.full((2, 2, 3, 3), 1 / 3), tokens, tokens)
    open_page(line, fragment=fragment)
    find_truncated = "labels => labels.filter(label => label.scrollWidth > label.clientWidth).map(x => x.textContent)"
    assert page.locator("bdi, .token span").evaluate_all(find_truncated) == []
    assert page.evaluate("() => document.documentElement.scrollWidth") == PHONE_CONTEXT["viewport"]["width"]


def test_invalid_url_fragment_values_fall_back_to_defaults(page, open_page):
    open_page(MEDIUM_LINE, fragment="#line=7&kind=cross&layer=3&head=99&word=2&to=x", head=4)
    assert get_menu_values(page) == ["0", "encoder", "3", "4"]
    assert_weights_shown(page, WEIGHTS[2, 3, 1])


def test_cell_readout_updates_with_head_and_clears_on_line_change(page, open_page):
    open_page(MEDIUM_LINE, SHORT_LINE)
    move_mouse(page, page.locator("#map"), 20.5 / 30, 7.5 / 30)
    for number in 1, 6:
        page.select_option("#head", str(number))
        readout = page.text_content("#cell")
        assert readout.startswith("w7 → w20: ") and parse_percent(readout) == approx_weights(
            WEIGHTS[0, number - 1, 7, 20]
        )
    move_mouse(page, page.locator("#heads"))
    assert page.text_content("#cell") == ""
    move_mouse(page, page.locator("#map"))
    page.select_option("#line", "1")
    assert page.text_content("#cell") == ""


def test_heatmap_pixels_labels_and_scale_match_weights(page, open_page):
    open_page(SHORT_LINE, kind="decoder", layer=2, head=3)
    pixels = page.eval_on_selector("#map", "map => [...map.getContext('2d').getImageData(0, 0, 9, 9).data]")
    red, _, _, opacity = np.reshape(pixels, (9, 9, 4)).transpose(2, 0, 1)
    intensity = (255 - red) / (255 - red[0, 0])  # the first word can attend only to itself
    assert np.array_equal(opacity > 0, np.tri(9))
    np.testing.assert_allclose(np.tril(intensity), SHORT_LINE["decoder"].weights[1, 2] ** 0.5, atol=0.01)
    map_box = page.locator("#map").bounding_box()
    for axis, start, length in ("row", "y", "height"), ("column", "x", "width"):
        label = page.locator(f"#{axis}-labels").get_by_text("w6").bounding_box()
        assert (label[start] + label[length] / 2 - map_box[start]) / map_box[length] == pytest.approx(6.5 / 9, abs=0.02)
    scale = page.locator("#scale").bounding_box()
    tick = page.locator("#scale").get_by_text("25%").bounding_box()
    assert tick["x"] + tick["width"] / 2 == pytest.approx(scale["x"] + scale["width"] / 2, abs=1)


def test_head_grid_ranks_heads_for_selected_query_and_key(page, open_page):
    open_page(MEDIUM_LINE)
    move_and_click(page, locate_token(page, 9))
    move_and_click(page, locate_token(page, 2, "keys"))
    head_weights = WEIGHTS[:, :, 9, 2].ravel()
    cells = page.locator("#heads button").evaluate_all(
        "cells => cells.map(cell => [cell.innerText.replace('·', '0'), getComputedStyle(cell).backgroundColor])"
    )
    assert [parse_percent(text) for text, _ in cells] == pytest.approx(head_weights, rel=0.051, abs=6e-4)
    red_values = np.array([int(re.search(r"\d+", color)[0]) for _, color in cells])
    assert np.corrcoef(red_values, head_weights**0.5)[0, 1] < -0.999
    top_heads = [divmod(index, 12) for index in np.argsort(-head_weights)[:5]]
    names = [f"layer {layer + 1}, head {head + 1}" for layer, head in top_heads]
    assert [text.rpartition(" ")[0] for text in page.locator("#top-heads button").all_inner_texts()] == names
    assert f"most in {names[0]}:" in page.text_content("#summary")
    move_and_click(page, page.locator("#top-heads button").nth(1))
    assert_weights_shown(page, WEIGHTS[top_heads[1]][9])

    move_and_click(page, page.locator("#map"), 20.5 / 30, 7.5 / 30)
    assert page.text_content("#heads-title") == "Heads that link w7 to w20"
    page.click("#unlink")
    assert page.locator("#heads canvas:visible").count() == 144


def test_default_view_shows_word_alignment_for_translation(page, open_page, translator):
    attention = fairseq_plugin.load(translator).attention("Elle dessine la pomme rouge.")
    open_page(attention)
    assert page.text_content("#source") == attention.text and page.text_content("#translation") == attention.translation
    for english, french in ("red", "rouge"), ("apple", "pomme"):
        move_mouse(page, locate_token(page, attention["cross"].queries.index(english)))
        assert page.locator("#top-keys bdi").first.text_content() == french


def test_default_layer_skips_uniform_and_single_key_attention(page, open_page):
    tokens = [*map(DisplayToken, "abcd"), DisplayToken("</s>", is_special=True)]
    line = LineAttention("a b c d", {}, "a b c d")
    uniform_weights = np.full((5, 5), 0.2)
    aligned_weights = 0.5 * np.eye(5)[[1, 0, 2, 3, 4]] + 0.1
    layers = np.stack([uniform_weights, np.eye(5)[[0] * 5], aligned_weights, np.eye(5)[[4] * 5]])
    line.add_map("cross", layers[:, None].repeat(2, 1), tokens, tokens)
    open_page(line)
    assert get_menu_values(page) == ["0", "cross", "3", "mean"]


def test_long_line_shows_small_weights_and_masked_keys(page, open_page):
    open_page(LONG_LINE, kind="decoder")
    locate_token(page, 100).click()
    texts = page.locator("#keys small").all_inner_texts()
    assert texts[101:] == ["masked"] * 29
    assert [parse_percent(text) for text in texts[:101]] == approx_weights(
        LONG_LINE["decoder"].weights[0, 0, 100, :101]
    )
    locate_token(page, 120, "keys").click()
    assert "masked, as it comes later" in page.text_content("#cell") and not page.locator("#top-heads *").count()


def test_text_contrast_meets_wcag_for_every_weight(page, open_page):
    line = build_random_line(60, 1, 1)
    line["encoder"].weights[0, 0, 0] = np.linspace(0, 1, 60) ** 2
    open_page(line, fragment="#word=1")
    colors = page.locator("#keys .token").evaluate_all(
        "tokens => tokens.map(token => "
        "[getComputedStyle(token.lastChild).color, getComputedStyle(token).backgroundColor])"
    )
    channels = np.array(re.findall(r"\d+", str(colors)), float).reshape(60, 2, 3) / 255
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)  # the WCAG 2 formula
    luminance = linear @ [0.2126, 0.7152, 0.0722] + 0.05
    assert (luminance.max(1) / luminance.min(1)).min() >= 4.5


@pytest.mark.parametrize("page", [PHONE_CONTEXT], indirect=True)
def test_mobile_layout_has_no_overflow_and_shows_summary_on_tap(page, open_page):
    line = build_random_line(130, 2, 12)
    line.text += "x" * 200
    line["encoder"].queries[90] = line["encoder"].keys[3] = "https://example.com/" + "long" * 30
    open_page(line, line)

    def assert_summary_shown(layer, head, key=None):
        weights = line["encoder"].weights[layer - 1, head - 1, 90]
        summary_box = page.locator("#summary").bounding_box()
        assert (
            summary_box["y"] >= 0
            and summary_box["y"] + summary_box["height"] <= PHONE_CONTEXT["viewport"]["height"] + 1
        )
        assert parse_percent(page.locator("#top-keys li").first.text_content()) == approx_weights(
            weights[key or weights.argmax()]
        )
        assert page.evaluate("() => document.documentElement.scrollWidth") == PHONE_CONTEXT["viewport"]["width"]

    locate_token(page, 90).tap()
    assert_summary_shown(1, 1)
    locate_head(page, 2, 12).tap()
    assert_summary_shown(2, 12)
    locate_token(page, 3, "keys").tap()
    assert_summary_shown(2, 12, key=3)


def test_subword_tokens_are_adjacent_and_spans_are_highlighted(page, open_page, translator):
    attention = fairseq_plugin.load(translator).attention("Il aime <b>le chatjardin</b> de {name}. Elle est contente.")
    open_page(attention, kind="encoder", fragment="#word=1")
    words = page.locator("#queries .word").evaluate_all(
        "elements => elements.map(word => [word.textContent, word.children.length])"
    )
    assert [text for text, _ in words[:4]] == ["Il", "aime", "le", "chatjardin"] and words[3][1] > 1
    left, right = (piece.bounding_box() for piece in page.locator("#queries .word").nth(3).locator("button").all()[:2])
    assert left["x"] + left["width"] == pytest.approx(right["x"], abs=0.1)
    assert page.locator("#source .around").all_inner_texts() == ["<b>", "</b>"]
    assert page.inner_text("#source .replaced") == page.locator("#queries .replaced").first.inner_text() == "{name}"
    second_sentence_start = attention["encoder"].keys.index("</s>") + 1
    assert page.locator("#keys .hatched").count() == len(attention["encoder"].keys) - second_sentence_start
    assert (
        locate_token(page, second_sentence_start, "keys").get_attribute("title") == "Masked: it is in another sentence"
    )


def test_flags_set_initial_view_and_menus_update_it(page, translator, tmp_path):
    lines = ["Il aime le chat.", "", "Nous ne cherchons pas la maison."]
    run_cli_ok(f"attention {translator} --output {tmp_path}/a.html --kind encoder --layer 2 --head 3", "\n".join(lines))
    first_attention, _, last_attention = fairseq_plugin.load(translator).attention(lines)
    page.goto((tmp_path / "a.html").as_uri())
    move_mouse(page, locate_token(page, 2))
    assert get_menu_values(page) == ["0", "encoder", "2", "3"]
    assert_weights_shown(page, first_attention["encoder"].weights[1, 2, 2])

    page.select_option("#line", label=f"3. {lines[2]}")
    page.select_option("#kind", "cross")
    assert page.locator("#queries .token").all_inner_texts() == last_attention["cross"].queries
    locate_head(page, 1, 4).click()
    move_mouse(page, locate_token(page, 3))
    assert_weights_shown(page, last_attention["cross"].weights[0, 3, 3])
    page.select_option("#layer", "2")
    page.select_option("#head", "mean")
    assert_weights_shown(page, last_attention["cross"].weights[1, :, 3].mean(0))


def test_notebook_iframe_is_interactive(page):
    page.set_content(f"<div style='width:900px'>{MEDIUM_LINE._repr_html_()}</div>")
    frame = page.frame_locator("iframe")
    history_length = page.evaluate("() => history.length")
    move_and_click(page, locate_token(frame, 0))
    move_and_click(page, locate_head(frame, 3, 5))
    press_keys(page, "ArrowRight")
    assert_weights_shown(frame, WEIGHTS[2, 5, 0])
    assert frame.locator("html").evaluate("root => root.scrollWidth <= root.clientWidth")
    assert page.evaluate("() => history.length") == history_length


@pytest.mark.parametrize("in_notebook", [False, True])
def test_html_in_input_is_escaped(page, masked_lm, tmp_path, in_notebook):
    line = "</script><script>throw(1)</script> <!-- $& {{main.js}} \"中国' <img src=x>"
    attention = fairseq_plugin.load(masked_lm).attention(line)
    attention["encoder"].queries[-1] = "<img src=x onerror=throw(1)>"
    if in_notebook:
        page.set_content(attention._repr_html_())
    else:
        attention.save(tmp_path / "a.html")
        page.goto((tmp_path / "a.html").as_uri())
    frame = page.frame_locator("iframe") if in_notebook else page
    locate_token(frame, -1).click()
    locate_token(frame, 1, "keys").click()
    *words, last_label = frame.locator("#queries .token").all_text_contents()
    assert "".join(words[1:]).replace("…", "").replace("␣", "") == line.replace(" ", "")
    assert last_label == "<img src=x onerror=throw(1)>" and frame.locator("img").count() == 0
    assert frame.locator("#source").text_content() == line
