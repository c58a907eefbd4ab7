// Opened from a file, a command can name its case from anywhere.
for (const command of document.querySelectorAll("[data-case]")) {
  const folder = new URL(document.body.dataset.root + command.dataset.case, location.href);
  const path = folder.pathname.replace(/^\/(?=[A-Za-z]:)/, "");
  if (folder.protocol === "file:" && !folder.host && /^[\w@.:/-]+$/.test(path) && /^[\w@./-]+$/.test(command.dataset.case)) {
    command.textContent = command.textContent.replace(/^(opconform replay )\S+/, (_, start) => start + path);
  }
}

const form = document.querySelector(".filters");
if (form) {
  const { search, family, verdict } = form.elements;
  const apply = () => {
    const words = search.value.toLowerCase().split(/\s+/);
    const fits = (row) =>
      words.every((word) => row.dataset.search.toLowerCase().includes(word)) &&
      (!family.value || row.dataset.family === family.value) &&
      (!verdict.value || row.dataset.verdicts.split(",").includes(verdict.value));
    for (const row of document.querySelectorAll("tr[data-search]")) row.hidden = !fits(row);
    const count = (selector) => document.querySelectorAll(`#matrix tbody ${selector}`).length;
    form.elements.shown.value = `${count("tr:not([hidden])")} of ${count("tr")} ops`;
  };
  form.hidden = false;
  form.addEventListener("input", apply);
  form.addEventListener("submit", (event) => event.preventDefault());
  addEventListener("pageshow", apply); // going back restores the fields
}
