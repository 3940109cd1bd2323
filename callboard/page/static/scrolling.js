// Keeps the end of the transcript in view as it grows or its pane shrinks, until the reader scrolls away.

const NEAR_END_PX = 40;

export class Scrolling {
  #scroller;
  #follows = true;
  /** Where it last stood. A move from here is the reader's, whatever has grown meanwhile. */
  #top = 0;

  constructor(scroller, content) {
    this.#scroller = scroller;
    scroller.addEventListener("scroll", () => {
      const { scrollTop } = scroller;
      if (scrollTop !== this.#top) this.#follows = this.#isAtEnd && (this.#follows || scrollTop > this.#top);
      this.#top = scrollTop;
    });
    const observer = new ResizeObserver((entries) => {
      if (entries.some(({ target }) => target === scroller) && content.childElementCount) this.keepUp();
      // Growth that nobody kept up with is something that the reader opened, and wants to see.
      else this.#follows &&= this.#isAtEnd;
    });
    for (const element of [scroller, content]) observer.observe(element);
  }

  get #isAtEnd() {
    const { scrollTop, scrollHeight, clientHeight } = this.#scroller;
    return scrollHeight - scrollTop - clientHeight < NEAR_END_PX;
  }

  keepUp() {
    if (this.#follows) this.follow();
  }

  follow() {
    this.#follows = true;
    this.#moveTo(this.#scroller.scrollHeight);
  }

  /** Stops following, and puts an element this far from the top of the window. */
  hold(element, top) {
    this.#follows = false;
    this.#moveTo(this.#scroller.scrollTop + element.getBoundingClientRect().top - top);
  }

  #moveTo(top) {
    this.#scroller.scrollTop = top;
    this.#top = this.#scroller.scrollTop;
  }
}
