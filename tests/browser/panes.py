"""The parts of a debugger widget on a page."""

from playwright.sync_api import expect


class Panes:
    def __init__(self, output):
        self.root = output.locator(".tk-debugger")
        self.selection = self.root.locator(".tk-selection")
        self.list, self.graph, self.node, self.value = (
            self.root.get_by_role("region", name=name, exact=True)
            for name in ("Tensor list", "Graph", "Node", "Value")
        )
        self.input = self.root.get_by_role("combobox", name="Command")
        self.output = self.root.get_by_role("log")
        self.numbers = self.value.locator("td")
        self.boxed = self.value.locator("td[aria-current]")
        self.step = self.root.locator(".tk-top")
        self.links = self.node.locator(".tk-links").get_by_role("link")
        self.settle()

    def box(self, word):
        return self.value.get_by_role("spinbutton", name=word)

    def settle(self):
        expect(self.root).to_have_attribute("aria-busy", "false")

    def type(self, line):
        self.input.fill(line)
        self.input.press("Enter")

    def press(self, name):
        self.root.get_by_role("button", name=name, exact=True).click()

    def expect_everywhere(self, node, line):
        expect(self.selection).to_have_text(f"{node}:0")
        expect(self.list.get_by_role("option", selected=True)).to_contain_text(f"{node}:0")
        expect(self.graph.locator(".tk-selected")).to_have_attribute("data-name", node)
        expect(self.node.locator("[aria-current]")).to_contain_text(line)
        expect(self.value).to_have_attribute("data-name", f"{node}:0")
