// Extensions to Swagger UI: plots, previews of large responses, job progress, and checks on uploaded files.

// Swagger UI highlights the syntax of a whole response, which takes seconds per megabyte.
const MAX_HIGHLIGHTED_CHARACTERS = 100_000;
const PREVIEW_CHARACTERS = 10_000;
const ZOOM_FACTOR = 1.5;
const JOB_POLL_MILLISECONDS = 300;
const FILE_EXTENSIONS = { json: "json", csv: "csv", svg: "svg", arrow: "arrows" };

let lastExport = null;

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function createButton(label, onclick) {
  return createElement("button", { type: "button", className: "btn", onclick }, label);
}

function createDownloadLink(label, objectUrl, mediaType) {
  const extension = FILE_EXTENSIONS[mediaType.match(/json|csv|svg|arrow/)] ?? "txt";
  return createElement("a", { className: "btn", href: objectUrl, download: `result.${extension}` }, label);
}

function renderPlot(objectUrl, mediaType) {
  // An <img> draws the SVG without running anything in it.
  const image = createElement("img", { src: objectUrl, className: "plot", alt: "A plot of the result" });
  const setWidth = (pixels) => {
    Object.assign(image.style, { maxWidth: pixels ? "none" : "", width: pixels ? `${pixels}px` : "" });
  };
  const toolbar = createElement(
    "div",
    { className: "toolbar" },
    createButton("Zoom in", () => setWidth(image.width * ZOOM_FACTOR)),
    createButton("Zoom out", () => setWidth(image.width / ZOOM_FACTOR)),
    createButton("Actual size", () => setWidth(image.naturalWidth)),
    createButton("Fit", () => setWidth(null)),
    createDownloadLink("Save SVG", objectUrl, mediaType),
  );
  return [toolbar, createElement("div", { className: "plot-viewport" }, image)];
}

function renderPreview(objectUrl, mediaType, content) {
  const link = createDownloadLink("Download the response", objectUrl, mediaType);
  if (content instanceof Blob) return [createElement("div", { className: "toolbar" }, link)];
  const note = `The first ${PREVIEW_CHARACTERS.toLocaleString()} of ${content.length.toLocaleString()} characters.`;
  return [
    createElement("div", { className: "toolbar" }, link, note),
    createElement("pre", { className: "preview" }, content.slice(0, PREVIEW_CHARACTERS)),
  ];
}

function selectRenderer({ content, contentType, headers }) {
  if (/^image\/svg/.test(contentType)) return renderPlot;
  if (headers?.["content-disposition"]) return null; // Swagger UI links to an attachment itself.
  const isBinary = content instanceof Blob && content.size > 0;
  return isBinary || content?.length > MAX_HIGHLIGHTED_CHARACTERS ? renderPreview : null;
}

function getAtPath(spec, path) {
  return path.reduce((value, key) => value?.[key], spec);
}

/** Return a copy of `value` with its references into `spec` inlined. A recursive one stays a reference. */
function inlineReferences(spec, value, ancestors = []) {
  if (value === null || typeof value !== "object") return value;
  if (Array.isArray(value)) return value.map((item) => inlineReferences(spec, item, ancestors));
  const { $ref, ...siblings } = value;
  if (typeof $ref === "string" && !ancestors.includes($ref)) {
    const target = getAtPath(spec, $ref.split("/").slice(1));
    return { ...inlineReferences(spec, { ...target, ...siblings }, [...ancestors, $ref]), $$ref: $ref };
  }
  return Object.fromEntries(
    Object.entries(value).map(([key, item]) => [key, inlineReferences(spec, item, ancestors)]),
  );
}

const DubitoPlugin = () => ({
  fn: {
    // For OpenAPI 3.1, the default resolver parses the whole document again whenever a route is opened.
    resolveSubtree: async (spec, path) => ({ spec: inlineReferences(spec, getAtPath(spec, path)), errors: [] }),
  },
  wrapComponents: {
    // Every open route is rendered again after each action, which would convert and sanitize each description.
    Markdown: (Original, { React }) => ({ source, className }) =>
      React.useMemo(() => React.createElement(Original, { source, className }), [source, className]),
    // Closing a route empties its file input, but Swagger UI would keep the file as the request body.
    RequestBody: (Original, { React }) => (props) => {
      const latestProps = React.useRef(props);
      latestProps.current = props;
      const forgetFile = () => {
        if (latestProps.current.requestBodyValue instanceof File) latestProps.current.onChange(undefined);
      };
      React.useEffect(() => forgetFile, []);
      return React.createElement(Original, props);
    },
    responseBody: (Original, { React }) => (props) => {
      const container = React.useRef(null);
      const render = selectRenderer(props);
      React.useEffect(() => {
        if (!render) return undefined;
        const objectUrl = URL.createObjectURL(new Blob([props.content], { type: props.contentType }));
        container.current.replaceChildren(...render(objectUrl, props.contentType, props.content));
        return () => URL.revokeObjectURL(objectUrl);
      }, [render, props.content]);
      return render
        ? React.createElement("div", { ref: container, key: "rendered" })
        : React.createElement(Original, props);
    },
  },
});

/** Show `children` below the Execute button of the operation `panel`, in place of what was shown there. */
function showNotice(panel, className, ...children) {
  panel.querySelector(".notice")?.remove();
  const notice = createElement("div", { className: `notice toolbar ${className}`, role: "status" }, ...children);
  panel.querySelector(".responses-wrapper")?.before(notice);
  return notice;
}

/** Show the progress of the job at `jobUrl` in `panel`, with a button that cancels it, until it ends. */
async function monitorJob(panel, jobUrl, authorization) {
  const headers = authorization ? { Authorization: authorization } : {};
  const progress = createElement("progress", { max: 1, value: 0 });
  const label = createElement("span");
  const cancel = createButton("Cancel the job", () => fetch(jobUrl, { method: "DELETE", headers }));
  const notice = showNotice(panel, "job", progress, label, cancel);
  while (notice.isConnected) {
    const response = await fetch(jobUrl, { headers }).catch(() => null);
    if (!response?.ok) return notice.remove();
    const job = await response.json();
    jobUrl = new URL(job.id, jobUrl); // The id "latest" may come to mean another job.
    progress.value = job.progress;
    label.textContent = `${job.status}, ${Math.round(100 * job.progress)}%`;
    if (job.finished_at) return cancel.remove();
    await new Promise((resolve) => setTimeout(resolve, JOB_POLL_MILLISECONDS));
  }
}

/** Return why the file of `input` cannot be sent, or null if it can. */
async function findFileError(input) {
  if (!input.files.length) return "Choose a file to send.";
  try {
    await input.files[0].slice(0, 1).arrayBuffer();
    return null;
  } catch {
    // Browsers revoke access to a file that has changed since it was chosen.
    const { name } = input.files[0];
    input.value = "";
    return `${name} has changed on disk. Choose it again.`;
  }
}

function selectFile(input, file) {
  const transfer = new DataTransfer();
  transfer.items.add(file);
  input.files = transfer.files;
  input.dispatchEvent(new Event("change", { bubbles: true }));
}

let activePanel = null;
let isFileChecked = false;

/** Let a click on Execute through only if the route's file input, if it has one, shows a readable file. */
async function checkFileBeforeExecute(event) {
  const button = event.target.closest("button.execute");
  if (!button) return;
  activePanel = button.closest(".opblock");
  activePanel.querySelector(".notice")?.remove();
  const input = activePanel.querySelector("input[type=file]");
  if (!input || isFileChecked) return;
  event.stopPropagation();
  if (!input.files.length && lastExport && activePanel.id.endsWith("-import_classifier")) selectFile(input, lastExport);
  const error = await findFileError(input);
  if (error) return showNotice(activePanel, "error", error);
  isFileChecked = true;
  button.click();
  isFileChecked = false;
}

function interceptRequest(request) {
  const panel = activePanel;
  const authorization = request.headers?.Authorization ?? request.headers?.authorization;
  if (/\/v1\/jobs\/[^/]+\/events$/.test(request.url)) {
    monitorJob(panel, new URL(request.url.replace(/\/events$/, ""), location), authorization);
  }
  request.userFetch = async (url, options) => {
    const response = await fetch(url, options);
    if (response.status === 202) {
      const { id } = await response.clone().json();
      monitorJob(panel, new URL(`v1/jobs/${id}`, location), authorization);
    }
    return response;
  };
  return request;
}

/** Reduce each response but the 200 to its description: they repeat a few schemas, and are slow to render. */
function removeRepeatedSchemas(response) {
  const spec = JSON.parse(response.text);
  for (const operation of Object.values(spec.paths).flatMap(Object.values)) {
    for (const [status, entry] of Object.entries(operation.responses)) {
      if (status !== "200") delete entry.content;
    }
  }
  return Object.assign(response, { text: JSON.stringify(spec) });
}

function interceptResponse(response) {
  if (response.url.endsWith("openapi.json")) return response.ok ? removeRepeatedSchemas(response) : response;
  if (response.ok && /\/export(\?|$)/.test(response.url)) lastExport = new File([response.data], "last-export.npz");
  // Swagger UI would convert the parsed copies to immutable collections, and only shows the text.
  if (response.text?.length > MAX_HIGHLIGHTED_CHARACTERS) response.obj = response.body = undefined;
  return response;
}

document.addEventListener("click", checkFileBeforeExecute, { capture: true });

SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#swagger-ui",
  plugins: [DubitoPlugin],
  requestInterceptor: interceptRequest,
  responseInterceptor: interceptResponse,
  deepLinking: true,
  tryItOutEnabled: true,
  displayRequestDuration: true,
  defaultModelsExpandDepth: 0,
  validatorUrl: null,
});
