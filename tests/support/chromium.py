"""Chromium for the viewer's tests. It can reach loopback and nothing else."""

import os
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path

from selenium import webdriver
from selenium.webdriver.support.ui import Select, WebDriverWait

from etude.envs.web.browser import FLAGS
from etude.view.server import Viewer
from etude.view.sources import Sources

MARKUP = "</script><img src=x onerror='document.title=1'><b id=bold>\x1b[2J[red]"


class Page:
    def __init__(self, driver):
        self.driver = driver

    def open(self, url):
        self.driver.get("about:blank")
        self.driver.get(url)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((node) => node.textContent)"
        return self.driver.execute_script(script, selector)

    def wait(self, selector, until=bool, seconds=20):
        """The texts of what matches, once they satisfy `until`."""
        found = WebDriverWait(self.driver, seconds, 0.02).until(
            lambda _: until(t := self.texts(selector)) and [t]
        )
        return found[0]

    def click(self, selector, text=""):
        """In one script, since the page may redraw between two."""
        script = """const [selector, text] = arguments;
            const node = [...document.querySelectorAll(selector)].find((n) => n.textContent.includes(text));
            return node && (node.click(), true);"""
        WebDriverWait(self.driver, 20, 0.02).until(
            lambda _: self.driver.execute_script(script, selector, text)
        )

    def enter(self, name, value):
        element = self.driver.find_element("name", name)
        if element.tag_name == "select":
            Select(element).select_by_value(value)
        script = "const [e, v] = arguments; e.value = v; e.dispatchEvent(new Event('input', {bubbles: true}))"
        self.driver.execute_script(script, element, value)

    def style(self, selector, name):
        return [e.value_of_css_property(name) for e in self.driver.find_elements("css selector", selector)]

    def scheme(self, name):
        features = [{"name": "prefers-color-scheme", "value": name}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def size(self, width, height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def errors(self):
        return [entry["message"] for entry in self.driver.get_log("browser") if entry["level"] == "SEVERE"]


@contextmanager
def browsing(size="1360,900"):
    os.environ.update(SE_OFFLINE="true", SE_AVOID_STATS="true")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    own = [f"--window-size={size}", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    for flag in [*FLAGS, *own, *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield Page(driver)


@contextmanager
def viewing(*paths):
    with Viewer(Sources(list(map(Path, paths))), 0) as viewer:
        (thread := threading.Thread(target=viewer.serve_forever, daemon=True)).start()
        try:
            yield viewer.url
        finally:
            viewer.shutdown()
            thread.join()
