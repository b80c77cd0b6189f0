// The images that go with the next message: chosen, pasted or dropped, and held as data: URLs.
import { add, byId, setText } from "./dom.js";

export function addImage(parent, { name, url }) {
  return Object.assign(add(parent, "img", ""), { src: url, alt: name });
}

export class Attachments {
  #images = [];
  #reading = Promise.resolve();

  constructor() {
    const chooser = byId("files");
    byId("attach").addEventListener("click", () => chooser.click());
    chooser.addEventListener("change", () => {
      this.#attach([...chooser.files]);
      chooser.value = "";
    });
    byId("message").addEventListener("paste", (event) => {
      // A spreadsheet puts a picture of the copied cells beside their text.
      if (!event.clipboardData.types.includes("text/plain")) this.#takeFiles(event, event.clipboardData);
    });
    document.addEventListener("dragover", (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    });
    document.addEventListener("drop", (event) => this.#takeFiles(event, event.dataTransfer));
  }

  get images() {
    return this.#images;
  }

  set images(images) {
    this.#images = images;
    setText(byId("attach-error"), "");
    const tray = byId("attached");
    tray.replaceChildren();
    for (const image of images) {
      const remover = Object.assign(add(tray, "button", ""), { type: "button", ariaLabel: `Remove ${image.name}` });
      addImage(remover, image);
      remover.addEventListener("click", () => {
        this.images = this.#images.filter((other) => other !== image);
        byId("message").focus();
      });
    }
  }

  // Resolves once every file that was given so far is among the images.
  whenRead() {
    return this.#reading;
  }

  #takeFiles(event, { files }) {
    if (!files.length) return;
    event.preventDefault();
    this.#attach([...files]);
  }

  #attach(files) {
    this.#reading = this.#reading.then(async () => {
      const outcomes = await Promise.allSettled(files.map(readImage));
      this.images = [...this.#images, ...outcomes.flatMap(({ value }) => value ?? [])];
      setText(byId("attach-error"), outcomes.find(({ reason }) => reason)?.reason.message ?? "");
      byId("message").focus();
    });
  }
}

function readImage(file) {
  return new Promise((resolve, reject) => {
    if (byId("attach").hidden) throw new Error("This model does not read images.");
    if (!file.type.startsWith("image/")) throw new Error(`${file.name} is not an image.`);
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, url: reader.result });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}
