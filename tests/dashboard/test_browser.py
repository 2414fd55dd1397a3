"""The real command, in headless Chromium. A script error or a breach of the content policy fails a test."""

import json
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from dashboard_site import MARKUP, POLICIES, environment, serving, shop_in
from playwright.sync_api import expect, sync_playwright
from services.authority import TimeStampAuthority

from execproof import Denied

pytestmark = pytest.mark.peers
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def site(tmp_path_factory, shared):
    folder = tmp_path_factory.mktemp("browser")
    site = shop_in(folder)

    def run(*arguments, check=True):
        variables = environment(site.settings.home)
        return subprocess.run(
            ["execproof", *arguments], env=variables, cwd=folder, capture_output=True, check=check
        )

    retail = shared / "data" / "traces" / "tau2-retail-gpt-4.1.jsonl.gz"
    run("import", retail, "--policies", shared / "policies" / "retail.yaml")
    with TimeStampAuthority(folder / "authority") as authority:
        run("anchor", "add", "rfc3161", authority.url, "--root", authority.ca)
        with serving(site.settings.home, "--policies", site.file) as link, sync_playwright() as playwright:
            site.url, site.link, site.run = link.partition("/signin")[0], link, run
            site.browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            yield site
            site.browser.close()


@pytest.fixture
def visit(site):
    """Opens a page by way of the sign-in form."""
    context, problems = site.browser.new_context(viewport={"width": 1400, "height": 900}), []
    page = context.new_page()
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda note: "Content Security" in note.text and problems.append(note.text))
    page.on(
        "request", lambda sent: sent.url.startswith((site.url, "blob:", "data:")) or problems.append(sent.url)
    )

    def open_page(path, role="viewer"):
        page.goto(site.url + path)
        page.get_by_label("Token").fill(site.tokens[role])
        page.keyboard.press("Enter")
        page.get_by_role("navigation", name="Pages").get_by_text("Overview").wait_for()
        return page

    yield open_page
    context.close()
    assert not problems


def download(page, name):
    with page.expect_download() as waiting:
        page.get_by_role("button", name=name, exact=True).click()
    return waiting.value.path()


def tab_to(page, target):
    target.wait_for()
    for _ in range(80):
        if target.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail(f"the keyboard cannot reach {target}")


def test_find_a_violation_open_its_step_and_download_a_proof_that_verifies(site, visit):
    page = visit("/")
    page.get_by_role("link", name="confirm_first").click()
    page.get_by_role("link", name="confirm_first", exact=True).first.click()
    step = page.get_by_role("region", name="The selected step")
    expect(step.locator(".evaluation.bad")).to_contain_text("trace.last_instruction = ")
    expect(step).to_contain_text("Inclusion proof")
    proof, trust = download(page, "Proof"), download(page, "Trust file")
    assert json.loads(proof.read_text())["traces"][0]["trace_id"] in page.url
    site.run("verify", proof, "--trust", trust)
    proof.write_text(proof.read_text().replace("order_id", "order_no", 1))
    assert site.run("verify", proof, "--trust", trust, check=False).returncode == 1
    page.reload()
    expect(page.get_by_text("Verified: timestamped")).to_be_visible()
    expect(step).to_contain_text("Anchored at")


def test_approve_a_waiting_call_by_keyboard_and_it_runs(site, visit):
    page = visit("/approvals", "approver")
    close_account = site.guard.tool(lambda account: f"closed {account}", name="close_account")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(close_account, "a-17")
        expect(page.get_by_role("article")).to_contain_text("a-17")
        assert not waiting.done()
        tab_to(page, page.get_by_label("Comment"))
        page.keyboard.type("Checked by phone")
        tab_to(page, page.get_by_role("button", name="Approve"))
        page.keyboard.press("Enter")
        assert waiting.result(60) == "closed a-17"
    expect(page.get_by_role("row").last).to_contain_text("approver-desk")
    page.goto(f"{site.url}/traces?text=Checked by phone")
    expect(page.locator("tbody tr")).to_have_count(1)


def test_build_a_rule_backtest_it_save_it_and_a_running_guard_enforces_it(site, visit):
    coupon = site.guard.tool(lambda value: "sent", name="coupon")
    assert [coupon(20), coupon(80)] == ["sent", "sent"]
    site.guard.flush()
    page = visit("/policies", "editor")
    page.get_by_role("button", name="New rule").click()
    page.get_by_label("Name").fill("coupon_limit")
    page.get_by_label("Tool", exact=True).fill("coupon")
    page.keyboard.press("Tab")
    expect(page.locator("#rule-fields option[value='action.params.value']")).to_be_attached()
    page.get_by_label("Field").fill("action.params.value")
    page.get_by_label("Operator").select_option(label="is at most")
    page.get_by_label("Value", exact=True).fill("50")
    page.get_by_role("button", name="Run backtest").click()
    expect(page.get_by_role("row").filter(has_text="coupon_limit would fire")).to_have_count(1)
    assert site.file.read_text() == POLICIES
    page.get_by_role("button", name="Review and save").click()
    expect(page.get_by_role("dialog")).to_contain_text("+      - action.params.value <= 50")
    expect(page.get_by_label("Why this change?")).to_be_focused()
    page.keyboard.type("Coupons were too large\n")
    expect(page.get_by_role("row").filter(has_text="Coupons were too large")).to_contain_text("editor-desk")
    assert site.file.read_text().startswith(POLICIES)
    with pytest.raises(Denied, match="coupon_limit"):
        for _ in range(300):
            coupon(80)
            time.sleep(0.1)
    assert coupon(50) == "sent"


def test_typing_is_checked_and_a_newer_file_is_not_overwritten(site, visit):
    page, original = visit("/policies", "editor"), site.file.read_text()
    page.set_viewport_size({"width": 360, "height": 400})
    page.get_by_role("button", name="a_person_closes").click()
    expect(page.get_by_role("button", name="Done")).to_be_in_viewport()
    page.get_by_role("textbox", name="YAML").fill(original.replace("effect: DENY", "efect: DENY", 1))
    expect(page.get_by_role("button", name=re.compile("Line 14: unknown key"))).to_be_visible()
    page.get_by_role("textbox", name="YAML").fill(original + "# mine\n")
    site.file.write_text(original + "# theirs\n")
    page.get_by_role("button", name="Review and save").click()
    page.get_by_role("button", name="Save and enforce").click()
    page.get_by_role("button", name="Discard my changes").click()
    expect(page.get_by_role("textbox", name="YAML")).to_have_value(original + "# theirs\n")


def test_violations_arrive_live_and_markup_stays_text(site, visit):
    page = visit("/violations?policy=refund_limit")
    expect(page.get_by_text("No violation matches")).to_be_visible()
    site.call("refund", MARKUP + "\u202e", MARKUP, MARKUP, MARKUP, amount=900, **{MARKUP: MARKUP})
    site.call(MARKUP)
    expect(page.locator("tbody tr")).to_contain_text(MARKUP)
    page.get_by_role("link", name="refund_limit").click()
    expect(page.get_by_role("treeitem").nth(1)).to_contain_text(MARKUP + "\\u{202e}")
    for path in (page.url, f"{site.url}/traces?text=onerror", f"{site.url}/traces?tool={MARKUP}"):
        page.goto(path)
        expect(page.locator("main")).to_contain_text("<img src=x")
        assert page.locator("main img, main script").count() == 0 and page.title() != "ran"


def test_a_search_is_its_url_and_falls_back_to_parts_of_words(site, visit):
    page = visit("/traces")
    expect(page.locator("tbody tr")).to_have_count(25)
    page.keyboard.press("/")
    page.keyboard.type("exchang\n")
    expect(page.locator("mark").first).to_have_text("exchang", ignore_case=True)
    assert page.url.endswith("/traces?text=exchang&inside_words=true")
    page.get_by_label("Text").fill("exchange")
    expect(page.get_by_label("Inside words")).not_to_be_checked()
    page.get_by_label("Text").fill("exchang")
    page.go_back()
    page.get_by_role("link", name="Older").click()
    expect(page.get_by_role("link", name="Newest")).to_be_visible()


def test_a_short_id_opens_its_trace_and_a_link_finds_a_name_with_odd_spaces(site, visit):
    trace_id = site.call("track", user=" two\nlines ")
    site.run("show", trace_id)
    page = visit(f"/traces?text={trace_id[:8]}")
    page.get_by_role("link", name="two lines").click()
    expect(page.locator("tbody tr")).to_contain_text(trace_id[:8])
    page.goto(f"{site.url}/traces?verdict=deny")
    expect(page.get_by_role("alert")).to_contain_text("Verdict: Input should be")
    page.get_by_label("Verdict").select_option(label="Any")
    expect(page.locator("tbody tr")).to_have_count(25)


def test_a_trace_of_5000_steps_draws_few_rows_and_follows_the_keyboard(site, visit):
    with site.guard.trace() as trace:
        trace.instruction("Check every order")
        for order in range(2499):
            site.guard.begin("look_up", {"order": order}).finish("fine")
    site.run("show", trace.id)
    page = visit(f"/traces/{trace.id}")
    selected = page.get_by_role("treeitem", selected=True)
    expect(selected).to_contain_text("Check every order")
    for key in ("End", "ArrowUp", "ArrowLeft"):
        page.keyboard.press(key)
    expect(selected).to_contain_text("2498")
    expect(page.get_by_role("region", name="The selected step")).to_contain_text("seal of 5,001 steps")
    assert page.url.endswith("step=4998") and page.get_by_role("treeitem").count() < 60
    page.get_by_role("tree").evaluate("list => list.scrollBy(0, -600)")
    expect(page.locator("#step-4955")).to_be_attached()
    numbers = page.get_by_role("treeitem").evaluate_all("rows => rows.map(row => +row.id.slice(5))")
    assert numbers == list(range(numbers[0], numbers[-1] + 1))
    page.set_viewport_size({"width": 360, "height": 700})
    page.get_by_role("button", name="Timeline").click()
    expect(selected.locator(".track")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
