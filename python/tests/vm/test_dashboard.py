import os
import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from forkd import Sandbox
from support import PATIENCE_SECS, eventually, run

MARKUP = "<img src=x onerror=alert(1)>"
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser(assets):
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("NOT TESTED: no chromium on PATH")
    expect.set_options(timeout=PATIENCE_SECS * 1000)
    # It starts before the fixture that removes proxies from the environment.
    arguments = [*QUIET, "--no-proxy-server"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=arguments)


@pytest.fixture
def page(daemon, browser):
    """A browser's page that may neither fail, nor break its policy, nor call another host."""
    faults = []
    with browser.new_page() as page:
        page.set_default_timeout(PATIENCE_SECS * 1000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
        page.on("request", lambda r: r.url.startswith(daemon.base_url) or faults.append(r.url))
        page.on("dialog", lambda d: d.accept() if d.type == "confirm" else faults.append(d.message))
        yield page
    assert faults == []


def link():
    return run("forkd", "ui", "--no-browser").stdout.strip()


def press(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).first.click()


def test_a_link_signs_in_once(page, daemon):
    once = link()
    assert daemon.token not in once
    policy = page.goto(once).headers["content-security-policy"]
    assert policy.startswith("default-src 'none'; script-src 'self';")
    expect(page.locator("nav")).to_contain_text("python")
    assert "ticket" not in page.url
    again = httpx.post(page.url + "session", headers={"Forkd-Ticket": once.split("=")[1]})
    assert (again.status_code, daemon.token in again.text) == (401, False)

    page.evaluate("sessionStorage.clear()")
    page.reload()
    for token, region, text in [("bad", "#notices", "wrong"), (daemon.token, "nav", "python")]:
        page.get_by_label("Token").fill(token)
        press(page, "Sign in")
        expect(page.locator(region)).to_contain_text(text)
    expect(page.locator("nav")).to_be_visible()


def test_every_tab_shows_guest_text_as_text(page):
    page.goto(link())
    with Sandbox(labels={"name": MARKUP}, checkpoints=True) as sb:
        sb.files.write("/srv/a", "same\nold\n")
        tag = sb.branch()
        sb.commands.run(f"printf 'same\\n{MARKUP}\\n' >/srv/a")
        page.locator("nav").get_by_text(MARKUP).click()
        expect(page.locator(".step")).to_contain_text(MARKUP)
        expect(page.locator("#totals .private b")).not_to_have_text("0.0 MiB")

        press(page, "Diff", "tab")
        expect(page.locator("summary", has_text="/srv/a")).to_contain_text("added")
        page.get_by_label("Against").select_option(tag)
        page.get_by_label("Directory").fill("/srv")
        press(page, "Compare")
        expect(page.locator(".sides code")).to_have_text(["same", "same", "old", MARKUP])

        waiting = sb.commands.start("cat /srv/a; read line; echo $line >&2", stdin=True)
        press(page, "Output", "tab")
        expect(page.locator(".log")).to_contain_text(MARKUP)
        waiting.send("later\n")
        expect(page.locator(".log .stderr")).to_have_text("later\n")

        press(page, "Terminal", "tab")
        expect(page.locator(".terminal")).to_contain_text(f"root@{sb.id}")
        page.keyboard.type(
            "cat /srv/a; printf 'abX\\b\\033[31m%s\\033[0m\\033]0;t\\a\\n' $((6*7))\n"
        )
        expect(page.locator(".terminal")).to_contain_text(f"{MARKUP} ab42")
        expect(page.locator(".terminal").get_by_text("42", exact=True)).to_have_css(
            "color", "rgb(255, 123, 114)"
        )
        assert (page.locator("main img").count(), page.title()) == (0, "forkd")

        press(page, "History", "tab")
        page.locator(".step", has_text="printf").get_by_role("button", name="Undo").click()
        expect(page.locator(".undone")).to_have_count(3)
        assert sb.files.read("/srv/a") == "same\nold\n"


def test_fork_roll_back_and_kill(page, daemon):
    with Sandbox() as sb:
        sb.eval("kept = 1")
        page.goto(link())
        page.locator("nav").get_by_text(sb.id).click()
        press(page, "Fork")
        expect(page.locator("dl")).to_contain_text(f"Fork of{sb.id}")
        child = Sandbox.connect(page.locator("nav li li li .name").inner_text())
        assert child.eval("kept") == "1"
        press(page, "Roll back")
        eventually(lambda: page.title() and child.info().epoch == 1)
        assert child.eval("'kept' in dir()") == "False"
        press(page, "Kill")
        expect(page.locator("nav .dot")).to_have_count(1)
        assert [each["id"] for each in daemon.list_sandboxes()] == [sb.id]


def test_a_fork_before_a_step_inherits_the_settings(page, daemon):
    with Sandbox(checkpoints=True, network={"allow": []}, ttl_secs=3600) as sb:
        sb.eval("x = 1")
        page.goto(link())
        page.locator("nav").get_by_text(sb.id).click()
        press(page, "Fork before")
        expect(page.locator("nav .dot")).to_have_count(2)
        [child] = (each for each in Sandbox.list() if each.id != sb.id)
        info, has_x = child.info(), child.eval("'x' in dir()")
        child.kill()
        assert (info.network["allow"], bool(info.expires_at_unix), has_x) == ([], True, "False")
