// The transcript reader. Whatever a model or a game wrote enters the page as text nodes alone.
(async () => {
  const find = (id) => document.getElementById(id);
  if (!find("reader")) return;

  const PAGE = 50;
  const OUTCOMES = {
    "last episode succeeded": (meta) => meta.successes.at(-1),
    "last episode failed": (meta) => !meta.successes.at(-1),
    "scored more at the end": (meta) => meta.scores.at(-1) > meta.scores[0],
    "scored less at the end": (meta) => meta.scores.at(-1) < meta.scores[0],
    "never succeeded": (meta) => !meta.successes.some(Boolean),
  };
  const runNames = [...find("filter-run").options].slice(1).map((option) => option.text);
  const everything = JSON.parse(await unpack("index")).map(
    ([run, step, group, opponent, seat, scores, successes, chunk, line]) => (
      { run, step, group, opponent, seat, scores, successes, chunk, line }
    ),
  );
  let matching = [];
  let first = 0;
  let chosen;

  async function unpack(id) {
    const text = atob(find(id).textContent);
    const bytes = new Uint8Array(text.length).map((_, at) => text.charCodeAt(at));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    return new Response(stream).text();
  }

  function make(tag, className, ...children) {
    const element = Object.assign(document.createElement(tag), { className });
    element.append(...children);
    return element;
  }

  function signed(value) {
    if (value === null) return "not finite";
    return `${value > 0 ? "+" : ""}${Number(value.toPrecision(3))}`.replace(/^-/, "−");
  }

  function badge(className, value, label = "") {
    const sign = value > 0 ? "good" : value < 0 ? "bad" : "";
    return make("span", `badge ${className} ${sign}`, label, make("b", "", signed(value)));
  }

  function whereabouts(meta) {
    const run = runNames.length > 1 ? `${runNames[meta.run]} · ` : "";
    return `${run}step ${meta.step} · group ${meta.group} · seat ${meta.seat}`;
  }

  function filter() {
    const [run, step, opponent, outcome] = ["run", "step", "opponent", "outcome"].map(
      (name) => find(`filter-${name}`).value,
    );
    matching = everything.filter(
      (meta) =>
        (!run || meta.run === Number(run)) &&
        (!step || meta.step === Number(step)) &&
        (!opponent || meta.opponent === opponent) &&
        (!outcome || OUTCOMES[outcome](meta)),
    );
    showPage(0);
  }

  function showPage(from) {
    first = from;
    const shown = matching.slice(first, first + PAGE);
    const [start, end, all] = [first + 1, first + shown.length, matching.length].map((number) =>
      number.toLocaleString("en"),
    );
    find("matches").textContent = shown.length ? `${start}–${end} of ${all}` : "No match";
    find("previous").disabled = first === 0;
    find("next").disabled = first + PAGE >= matching.length;
    find("list").replaceChildren(...shown.map(entry));
    find("list").scrollTop = 0;
    chosen = undefined;
    find("turns").replaceChildren();
    find("list").firstChild?.click();
  }

  function entry(meta) {
    const button = make(
      "button",
      "",
      make("b", "opponent", meta.opponent),
      make("span", "scores", ...meta.scores.map((score) => badge("", score))),
      make("small", "", whereabouts(meta)),
    );
    button.onclick = () => {
      find("list").querySelector("[aria-current]")?.removeAttribute("aria-current");
      button.setAttribute("aria-current", "true");
      showTurns(meta);
    };
    return button;
  }

  async function showTurns(meta) {
    chosen = meta;
    const line = (await unpack(`chunk-${meta.chunk}`)).split("\n")[meta.line];
    const { turns, notes, switches = {}, rows, feedback } = JSON.parse(line);
    if (chosen !== meta) return; // Another was opened in the meantime.
    const whole = find("whole-prompts").checked;
    const rewritten = turns.some((turn) => typeof turn.memory === "string");
    find("turns").replaceChildren(...(rewritten ? showMemory : showNotes)(meta, turns, notes));
    turns.forEach((turn, at) => {
      const before = turns[at - 1];
      if (turn.episode !== before?.episode) {
        const score = badge("", meta.scores[turn.episode - 1], "score ");
        const row = rows ? `, row ${rows[turn.episode - 1]}` : "";
        const change = turn.episode in switches ? ` after a switch (${switches[turn.episode]})` : "";
        find("turns").append(make("h3", "", `Episode ${turn.episode}${row}${change} `, score));
        const told = feedback?.[turn.episode - 1];
        if (told) find("turns").append(make("pre", "feedback", `Feedback: ${told}`));
      }
      find("turns").append(showTurn(turn, whole || !before ? "" : before.prompt));
    });
    find("turns").scrollTop = 0;
  }

  // What each episode began with. New words are marked, and those that were lost are struck out.
  function showMemory(meta, turns) {
    const starts = turns.filter(
      (turn, at) =>
        turn.kind === "play" &&
        (turns[at - 1]?.kind !== "play" || turns[at - 1].episode !== turn.episode),
    );
    const words = (text) => new Set(text.match(/[\p{L}\p{N}]+/gu));
    const rows = starts.slice(1).map((turn, at) => {
      const [before, now] = [words(starts[at].memory), words(turn.memory)];
      const marked = turn.memory
        .split(/([\p{L}\p{N}]+)/u)
        .map((piece) => (now.has(piece) && !before.has(piece) ? make("ins", "", piece) : piece));
      const lost = [...before].filter((word) => !now.has(word)).join(" ");
      const text = make("pre", "", ...marked, ...(lost ? ["\n", make("del", "", lost)] : []));
      return ledTo(meta, turns, turn.episode, "memory", text);
    });
    return rows.length ? [make("section", "notes", ...rows)] : [];
  }

  function ledTo(meta, turns, episode, label, text) {
    const played = turns.filter((turn) => turn.kind === "play" && turn.episode === episode);
    return make(
      "div",
      "led-to",
      make("div", "note", make("small", "", label), text),
      make(
        "div",
        "",
        make("small", "", `led to episode ${episode} `, badge("", meta.scores[episode - 1], "score ")),
        make("pre", "", played.map((turn) => lastLine(turn.response)).join("\n")),
      ),
    );
  }

  // Each note beside the episode that it led to. Older transcripts have only the whole reflection.
  function showNotes(meta, turns, notes) {
    const rows = turns
      .filter((turn) => turn.kind === "reflect")
      .map(({ episode, response }) =>
        ledTo(meta, turns, episode, "note", make("pre", "", notes?.[episode - 2] ?? response)),
      );
    return rows.length ? [make("section", "notes", ...rows)] : [];
  }

  function lastLine(text) {
    return text.trim().split("\n").at(-1).slice(-120);
  }

  // Prompts extend each other, so the lines that the one before had too are folded away.
  function showTurn(turn, earlier) {
    let same = 0;
    while (same < earlier.length && earlier[same] === turn.prompt[same]) same += 1;
    const cut = turn.prompt.slice(0, same).lastIndexOf("\n") + 1;
    const repeated = turn.prompt.slice(0, cut);
    const lines = repeated.split("\n").length - 1;
    const summary = make("summary", "", `${lines} line${lines === 1 ? "" : "s"} as before`);
    const folded = cut ? [make("details", "", summary, make("pre", "", repeated))] : [];
    const numbers = ["reward", "penalty", "return", "advantage"]
      .filter((name) => name !== "penalty" || turn.penalty !== 0)
      .map((name) => badge(name, turn[name], `${name} `));
    return make(
      "article",
      turn.kind,
      make("div", "prompt", ...folded, make("pre", "", turn.prompt.slice(cut))),
      make(
        "div",
        "answer",
        make("small", "", turn.kind === "reflect" ? "reflection" : "response"),
        make("pre", "response", turn.response),
        make("div", "numbers", ...numbers),
      ),
    );
  }

  function offer(name, values) {
    for (const value of values) find(`filter-${name}`).add(new Option(value, value));
  }

  offer("step", [...new Set(everything.map((meta) => meta.step))].sort((a, b) => a - b));
  offer("opponent", [...new Set(everything.map((meta) => meta.opponent))].sort());
  offer("outcome", Object.keys(OUTCOMES));
  for (const select of find("filters").querySelectorAll("select")) select.onchange = filter;
  find("whole-prompts").onchange = () => chosen && showTurns(chosen);
  find("previous").onclick = () => showPage(first - PAGE);
  find("next").onclick = () => showPage(first + PAGE);
  filter();
})();
