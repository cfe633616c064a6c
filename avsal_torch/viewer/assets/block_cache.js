// Loads blocks of frames through script elements, because a page opened from a file: URL cannot use fetch.
const MAX_CACHED_BLOCKS = 48;

class BlockCache {
  #promises = new Map();

  // `decode` converts a block's content to the value that `getBlock` resolves to.
  constructor(decode = (content) => content) {
    this.decode = decode;
  }

  getBlock(url) {
    if (!this.#promises.has(url)) this.#promises.set(url, this.#loadBlock(url));
    if (this.#promises.size > MAX_CACHED_BLOCKS) this.#promises.delete(this.#promises.keys().next().value);
    return this.#promises.get(url);
  }

  #loadBlock(url) {
    return new Promise((resolve, reject) => {
      const script = createElement("script", { src: url, onload: () => script.remove() });
      // The blocks in stored reports call this method by name.
      script.deliver = (content) => resolve(this.decode(content));
      script.onerror = () => {
        script.remove();
        this.#promises.delete(url);
        reject(new Error(`${url} was not found.`));
      };
      document.head.append(script);
    });
  }
}
