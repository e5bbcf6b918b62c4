// Filters and renders the pairs that answer_viewer.py encodes. Data reach the DOM only as text.
(async root => {
  const PAGE_SIZE = 20;
  const [indexElement, ...chunkElements] = root.querySelectorAll("script[type]");
  const controls = Object.fromEntries([...root.querySelectorAll("[name]")].map(c => [c.name, c]));
  const [statusElement, pairsElement] = ["output", ".pairs"].map(s => root.querySelector(s));

  function inflate(element) {
    const binary = atob(element.textContent), bytes = new Uint8Array(binary.length);
    for (let offset = 0; offset < bytes.length; offset++) bytes[offset] = binary.charCodeAt(offset);
    const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
    return new Response(stream).json();
  }

  const index = await inflate(indexElement), chunks = [];
  const [base, tuned] = index.sides, allBehaviors = [...index.behaviors.keys()];
  const isNumber = score => typeof score === "number";
  const isError = score => typeof score === "string";
  const SCORE_FILTERS = {
    "": () => true,
    rose: (before, after) => isNumber(before) && isNumber(after) && after > before,
    fell: (before, after) => isNumber(before) && isNumber(after) && after < before,
    unchanged: (before, after) => isNumber(before) && after === before,
    failed: (before, after) => isError(before) || isError(after),
  };
  const KIND_FILTERS = {
    "": () => true,
    sampled: pair => index.sampled[pair],
    greedy: pair => !index.sampled[pair],
    truncated: pair => base.truncated[pair] || tuned.truncated[pair],
  };
  let matches = [], latestUpdateId = 0, areMatchesStale = true;

  const getChunkIndex = pair => Math.floor(pair / index.pairsPerChunk);
  const getTexts = pair => chunks[getChunkIndex(pair)][pair % index.pairsPerChunk];
  const getSelectedBehaviors = () =>
    controls.behavior.value ? [Number(controls.behavior.value)] : allBehaviors;

  async function loadChunk(chunkIndex) {
    chunks[chunkIndex] ??= await inflate(chunkElements[chunkIndex]);
  }

  // Returns the pairs that pass every filter but the text. One behavior must pass all score filters.
  function filterByIndex() {
    const [context, behavior, score] = ["context", "behavior", "score"].map(n => controls[n].value);
    const [minimum, maximum] = [controls.minimum.valueAsNumber, controls.maximum.valueAsNumber];
    const hasRange = !isNaN(minimum) || !isNaN(maximum), behaviors = getSelectedBehaviors();
    const matchesKind = KIND_FILTERS[controls.kind.value];
    const matchesScores = (before, after) =>
      (before !== null || after !== null) && SCORE_FILTERS[score](before, after) &&
      (!hasRange || (isNumber(after) && !(after < minimum) && !(after > maximum)));
    return [...index.context.keys()].filter(pair =>
      (!context || index.context[pair] === Number(context)) && matchesKind(pair) &&
      (!(behavior || score || hasRange) ||
        behaviors.some(b => matchesScores(base.scores[b][pair], tuned.scores[b][pair]))));
  }

  // Returns the pairs that contain `query`, or stops early once a newer update has started.
  async function filterByText(pairs, query, updateId) {
    const containsQuery = text => text !== null && text.toLowerCase().includes(query);
    const questionMatches = index.questions.map(containsQuery);
    statusElement.textContent = "Searching…";
    for (const chunkIndex of new Set(pairs.map(getChunkIndex))) {
      await loadChunk(chunkIndex);
      if (updateId !== latestUpdateId) return [];
    }
    return pairs.filter(p => questionMatches[index.question[p]] || getTexts(p).some(containsQuery));
  }

  function createElement(tagName, className, ...children) {
    const element = Object.assign(document.createElement(tagName), {className});
    element.append(...children);
    return element;
  }

  const createTag = (text, className = "") => createElement("span", `tag ${className}`, text);
  const createText = (className, text) =>
    Object.assign(createElement("div", className, text), {dir: "auto"});

  function createScoreTags(pair, side) {
    return getSelectedBehaviors().flatMap(behavior => {
      const name = index.behaviors[behavior], score = side.scores[behavior][pair];
      if (score === null) return [];
      if (isError(score)) return [createTag(`${name}: scorer failed (${score})`, "warning")];
      const before = base.scores[behavior][pair];
      const arrow = !isNumber(before) || score === before ? "" : score > before ? " ↑" : " ↓";
      const value = Number.isInteger(score) ? score : Number(score.toPrecision(4));
      return [createTag(`${name}: ${value}${arrow}`, arrow && "changed")];
    });
  }

  function createAnswer(pair, text, sideIndex) {
    const side = index.sides[sideIndex];
    const details = createElement("div", "details",
      createElement("strong", "", index.modelLabels[sideIndex]), ...createScoreTags(pair, side),
      ...(side.truncated[pair] ? [createTag("truncated", "warning")] : []));
    const placeholder = text === null ? "Not sampled" : "Empty answer";
    return createElement("div", "answer", details,
      text?.trim() ? createText("text", text) : createText("missing", placeholder));
  }

  function createPair(pair) {
    const details = createElement("div", "details",
      createElement("bdi", "", index.contextLabels[index.context[pair]]),
      index.sampled[pair] ? createTag(`sample ${index.sample[pair]}`) : createTag("greedy", "changed"));
    const question = createText("question", index.questions[index.question[pair]]);
    return createElement("article", "", createElement("div", "prompt", details, question),
      ...getTexts(pair).map((text, sideIndex) => createAnswer(pair, text, sideIndex)));
  }

  async function showPage(requestedPage) {
    const updateId = ++latestUpdateId;
    root.ariaBusy = "true";
    if (areMatchesStale) {
      const query = controls.text.value.toLowerCase();
      const pairs = query ? await filterByText(filterByIndex(), query, updateId) : filterByIndex();
      if (updateId !== latestUpdateId) return;
      [matches, areMatchesStale] = [pairs, false];
    }
    const pageCount = Math.max(1, Math.ceil(matches.length / PAGE_SIZE));
    const page = Math.min(Math.max(1, Math.floor(requestedPage) || 1), pageCount);
    const pairs = matches.slice((page - 1) * PAGE_SIZE, page * PAGE_SIZE);
    await Promise.all([...new Set(pairs.map(getChunkIndex))].map(loadChunk));
    if (updateId !== latestUpdateId) return;
    pairsElement.replaceChildren(...pairs.map(createPair));
    pairsElement.scrollTop = 0;
    const [matchCount, pairCount] = [matches, index.context].map(a => a.length.toLocaleString("en"));
    statusElement.textContent = `${matchCount} of ${pairCount} pairs, page ${page} of ${pageCount}`;
    Object.assign(controls.page, {value: page, max: pageCount});
    controls.previous.disabled = page === 1;
    controls.next.disabled = page === pageCount;
    root.ariaBusy = "false";
  }

  controls.behavior.append(...index.behaviors.map((name, i) => new Option(name, i)));
  controls.context.append(...index.contextLabels.map((label, i) => new Option(label, i)));
  controls.behavior.parentElement.hidden = allBehaviors.length < 2;
  for (const name of ["score", "minimum", "maximum"]) {
    controls[name].parentElement.hidden = !allBehaviors.length;
  }
  root.querySelector(".filters").oninput = () => { areMatchesStale = true; showPage(1); };
  controls.page.onchange = () => showPage(controls.page.valueAsNumber);
  controls.previous.onclick = () => showPage(controls.page.valueAsNumber - 1);
  controls.next.onclick = () => showPage(controls.page.valueAsNumber + 1);
  await showPage(1);
  root.querySelector(".fallback").hidden = true;
  root.querySelector(".application").hidden = false;
})(document.currentScript.parentElement);
