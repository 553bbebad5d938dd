// A table whose rows are chosen by their radio buttons, and show their settings below it.
for (const picker of document.querySelectorAll(".picker")) {
  const radios = [...picker.querySelectorAll("input")];
  const panels = [...picker.querySelectorAll(".picked")];
  const list = picker.querySelector(".wide");
  const chosen = () => radios.findIndex((radio) => radio.checked);
  // A page that is written again, with other plans or another --pick, starts afresh.
  const key = JSON.stringify([location.pathname, chosen(), list.textContent]);
  let timer;

  function say(status, text) {
    clearTimeout(timer);
    for (const each of picker.querySelectorAll("[role=status]")) {
      each.textContent = each === status ? text : "";
    }
  }
  function show() {
    for (const [index, panel] of panels.entries()) panel.hidden = index !== chosen();
    say();
  }
  function restore() {
    try {
      radios[sessionStorage.getItem(key) ?? chosen()].checked = true;
    } catch {} // Storage may be switched off.
    show();
    const row = radios[chosen()].closest("tr").getBoundingClientRect();
    list.scrollTop += Math.max(0, row.bottom - list.getBoundingClientRect().bottom + 2);
  }

  picker.addEventListener("change", () => {
    show();
    try {
      sessionStorage.setItem(key, chosen());
    } catch {}
  });
  addEventListener("pageshow", restore);
  restore();
  for (const row of picker.querySelectorAll("tbody tr")) {
    const radio = row.querySelector("input");
    row.addEventListener("click", ({ target }) => target.closest("label") || radio.click());
    // The browser brings only the button into view. Under a pointer, scrolling would lose the click.
    const reveal = () => requestAnimationFrame(() => row.scrollIntoView({ block: "nearest" }));
    radio.addEventListener("focus", () => radio.matches(":focus-visible") && reveal());
    radio.addEventListener("change", reveal);
  }
  for (const block of picker.querySelectorAll(".copyable")) {
    const [code, status] = ["pre", "[role=status]"].map((name) => block.querySelector(name));
    block.querySelector("button").addEventListener("click", async () => {
      try {
        await navigator.clipboard.writeText(code.textContent);
        say(status, "Copied.");
        timer = setTimeout(say, 3000);
      } catch {
        getSelection().selectAllChildren(code);
        say(status, "The browser refused. The text is selected: copy it by hand.");
      }
    });
  }
}

