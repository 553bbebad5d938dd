// A table whose rows are chosen by their radio buttons, and show their settings below it.
for (const picker of document.querySelectorAll(".picker")) {
  const radios = [...picker.querySelectorAll("input")];
  const show = () => {
    for (const [index, panel] of picker.querySelectorAll(".picked").entries()) {
      panel.hidden = !radios[index].checked;
    }
  };
  picker.addEventListener("change", show);
  show();
  for (const row of picker.querySelectorAll("tbody tr")) {
    row.addEventListener("click", ({ target }) => {
      if (!target.closest("label")) row.querySelector("input").click();
    });
  }
  for (const block of picker.querySelectorAll(".copyable")) {
    const [code, status] = ["pre", "[role=status]"].map((name) => block.querySelector(name));
    block.querySelector("button").addEventListener("click", async () => {
      try {
        await navigator.clipboard.writeText(code.textContent);
        status.textContent = "Copied.";
      } catch {
        getSelection().selectAllChildren(code);
        status.textContent = "The browser refused. The text is selected: copy it by hand.";
      }
    });
  }
}

